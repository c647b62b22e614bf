"""The distance to the nearest of a linear risk's minimisers.

Two minimisers give the same margin to every row whose loss bends there, and the same value to every weight that a
penalty holds. The directions that this leaves are flat. They go on without end, unless they bring another row or a
weight to the end of its straight piece: then the minimisers are a polyhedron.
"""

from collections.abc import Callable, Iterator
from typing import NoReturn, Protocol

import numpy as np

from .._core.runtime.aliases import Array, Floats
from .._core.runtime.resources import TooLargeError, require_memory
from .background import on_matrices, product
from .curvature import Hessian
from .design import Design
from .polyhedron import Polyhedron
from .problem import Problem
from .slack import slack_at
from .spectra import BLURRED

# The most weights whose Gram matrix is decomposed, and the most directions of a polyhedron.
MOST_FREE, MOST_BOUNDED = 2048, 256
# A direction whose margins are a smaller share of their terms is flat, and a row with such a share ignores it.
FLAT, IGNORED = 1e-10, 1e-8
# The relative residual at which a projection on the rows of a wide X ends.
PROJECTED = 1e-13


def _refuse(reason: str) -> NoReturn:
    raise TooLargeError(f"the nearest minimiser is out of reach, as {reason}; add to l2, or read excess_risk")


def _margins(design: Design, directions: Floats) -> Iterator[tuple[range, Floats]]:
    """For blocks of rows, how the margins change along each direction. A shift of all classes is no change."""
    for rows in design.blocks(len(directions)):
        margins = np.array([design.margins(direction, rows) for direction in directions])
        yield rows, margins - margins.mean(1, keepdims=True) if design.classes > 1 else margins


def _flat_directions(design: Design, weights: Callable[[range], Floats], free: Array) -> Floats:
    """An orthonormal basis, as rows, of the moves of the `free` weights that no row of positive weight sees."""
    places = np.flatnonzero(free)
    classes, columns = np.divmod(places, design.n_coef)
    gram = Hessian(Design(design.risk, True, design.X), weights).matrix()
    gram = gram[np.ix_(columns, columns)]
    scales = np.sqrt(gram.diagonal())
    scales[scales == 0] = 1
    if design.classes > 1:
        gram *= (classes == classes[:, None]) - 1 / design.classes
    values, vectors = on_matrices(np.linalg.eigh, gram / scales / scales[:, None])
    directions = np.zeros((np.count_nonzero(values < BLURRED), design.n_params))
    if len(directions):
        directions[:, places] = vectors[:, : len(directions)].T / scales
        # The Gram matrix squares the condition number, so the rows themselves tell flat from nearly flat.
        blocks = ((m * np.sqrt(weights(rows))).reshape(len(m), -1) for rows, m in _margins(design, directions))
        gram = sum((product(m, m.T) for m in blocks), np.zeros(1)) / design.n
        values, vectors = on_matrices(np.linalg.eigh, gram)
        directions = product(vectors[:, values < FLAT**2].T, directions)
        directions[:, places] = on_matrices(np.linalg.qr, directions[:, places].T)[0].T
    return directions


def _seen_by_rows(design: Design, move: Floats) -> Floats:
    """The shortest vector with the same margins, for an X too wide for its Gram matrix."""
    from scipy.sparse.linalg import LinearOperator, lsmr

    every = range(design.n)
    lengths = np.sqrt(design.squared_lengths(every))
    factors = np.divide(design.weights(every) > 0, lengths, out=np.zeros(design.n), where=lengths > 0)
    rows = LinearOperator(
        (design.n, design.n_coef),
        matvec=lambda v: factors * design.margins(np.ascontiguousarray(v), every)[0],
        rmatvec=lambda u: design.combination(lambda part: design.n * (factors * u)[None, part.start : part.stop]),
        dtype=float,
    )
    found = lsmr(rows, rows @ move, atol=PROJECTED, btol=PROJECTED, conlim=0, maxiter=10 * min(rows.shape))
    if found[1] > 5:
        _refuse("X is wide and badly conditioned")
    return np.asarray(found[0])


def _flat_part(risk: Problem) -> Callable[[Floats], Floats]:
    """The projection of flattened errors on the flat directions, if no kink ends those."""
    design, classes = Design(risk, one_class=True), risk.model.classes
    free = ~design.penalised if risk.l2 else np.ones(design.n_coef, bool)
    is_narrow = not risk.l2 and design.n_coef <= MOST_FREE
    directions = _flat_directions(design, design.weights, free) if is_narrow else np.zeros((0, design.n_coef))

    def project(errors: Floats) -> Floats:
        by_class = errors.reshape(len(errors), classes, -1)
        shift = free * by_class.mean(1, keepdims=True) if classes > 1 else 0.0
        rest = (by_class - shift).reshape(-1, design.n_coef)
        if risk.l2 or is_narrow:
            flat = product(rest, directions.T, directions)
        else:
            flat = rest - np.array([_seen_by_rows(design, move) for move in rest])
        return np.reshape(flat.reshape(by_class.shape) + shift, errors.shape)

    return project


def _free_directions(design: Design, fixed: Array, free: Array) -> Floats:
    """`_flat_directions` for the `fixed` rows, without the Gram matrix of columns that cannot move."""
    if np.count_nonzero(free) > MOST_FREE:
        _refuse(f"the risk has straight pieces and over {MOST_FREE} free weights")
    if design.classes == 1 and not (free & design.penalised).any():
        return free[None].astype(float) if free.any() and not fixed.any() else np.zeros((0, design.n_params))
    kept = np.ones(design.n_params, bool)
    if design.n_coef > MOST_FREE and design.X is not None:
        chosen = design.columns_of(free)
        kept, design = design.entries_of(chosen), Design(design.risk, columns=design.X[:, np.flatnonzero(chosen)])
    narrow = _flat_directions(design, lambda rows: design.weights(rows) * fixed[rows.start : rows.stop], free[kept])
    require_memory(2.0 * len(narrow) * len(free), "the flat directions")
    directions = np.zeros((len(narrow), len(free)))
    directions[:, kept] = narrow
    return directions


def _row_faces(design: Design, directions: Floats, sides: Floats, room: Floats) -> Iterator[tuple[Floats, Floats]]:
    """The normals and distances of the faces where rows reach the end of their straight pieces."""
    terms = np.sqrt(directions**2 @ design.column_squares(lambda rows: design.weights(rows)[None]))
    for rows, margins in _margins(design, directions):
        normals = margins[:, 0].T * sides[rows.start : rows.stop, None]
        matters = (np.abs(normals) > IGNORED * terms).any(1)
        yield normals[matters], room[rows.start : rows.stop][matters]


def _to_polyhedron(risk: Problem, best: Floats) -> Callable[[Floats], Floats] | None:
    """Squared distances from errors. None if the minimisers are those of a strictly convex loss."""
    slack = slack_at(design := Design(risk), best)
    if not risk.l1 and not slack.row_sides.any():
        return None
    free = (slack.weight_sides != 0) | (~design.penalised if risk.l1 or risk.l2 else True)
    directions = _free_directions(design, (slack.row_sides == 0) & (design.weights(range(design.n)) > 0), free)
    if not len(directions):
        return _squares
    moving = (slack.weight_sides != 0) & (np.abs(directions) > IGNORED).any(0)
    faces = [((directions[:, moving] * slack.weight_sides[moving]).T, np.abs(best[moving]))]
    if slack.row_sides.any():
        require_memory(3.0 * design.n * len(directions), "the faces of the set of minimisers")
        faces += _row_faces(design, directions, slack.row_sides, slack.row_room)
    polyhedron = Polyhedron(*(np.concatenate(parts) for parts in zip(*faces, strict=True)))
    if polyhedron.rank > MOST_BOUNDED:
        _refuse(f"the minimisers are a polyhedron in over {MOST_BOUNDED} dimensions")

    def distances(errors: Floats) -> Floats:
        along = product(errors, directions.T)
        return _squares(errors - product(along, directions)) + polyhedron.squared_distances(along)

    return distances


def _squares(errors: Floats) -> Floats:
    squares: Floats = np.sum(errors**2, axis=1)
    return squares


class MaybeNoisy(Protocol):
    @property
    def noiseless(self) -> object: ...


def distances_to_minimizers(risk: MaybeNoisy, best: Floats, start: Floats) -> Callable[[Floats], Floats]:
    """A function from flattened iterates of SGD, which began at `start`, to their squared distances.

    `best` is one minimiser. An iterate that overflowed has an infinite or NaN distance.
    """
    plain, best = risk.noiseless, best.ravel()
    # The Gaussian streams have one minimiser each, and of another risk no second one is known.
    if not isinstance(plain, Problem) or (plain.l2 and not plain.model.intercept):
        return lambda points: _squares(points - best)
    is_strict = (plain.loss_function.is_quadratic or plain.loss_function.recession_cone) and (plain.l2 or not plain.l1)
    if not is_strict and (distances := _to_polyhedron(plain, best)):
        return lambda points: distances(points - best)
    flat_part = _flat_part(plain)
    if risk.noiseless is risk:
        # No gradient has a flat part, so the minimiser nearest to the start stays the nearest.
        nearest = best + flat_part((start.ravel() - best)[None])[0]
        return lambda points: _squares(points - nearest)
    return lambda points: _squares(points - best - flat_part(np.where(np.isfinite(points), points - best, 0)))
