"""Sums of outer products of wide gradients, by BLAS and by SciPy's sparse products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.runtime.config import threads
from .._core.runtime.resources import require_memory
from .lazy import BLOCK_NUMBERS

if TYPE_CHECKING:
    from .weighted_rows import WeightedRows

# The largest piece of a product that is held at once, and the most multiplications between looks at Ctrl-C.
PRODUCT_NUMBERS = 1 << 23
BLAS_CALL_WORK = 1 << 34


def _dense_blocks(clouds: list[WeightedRows], columns: int) -> Iterator[Floats]:
    """The clouds' matrices, in blocks that suit a product with `columns` columns. Each overwrites the last."""
    size = clouds[0].g.shape[1]
    height = max(1, min(max(BLOCK_NUMBERS // size, 1024), PRODUCT_NUMBERS // size, BLAS_CALL_WORK // (size * columns)))
    buffer = np.empty((min(height, max(cloud.n_rows for cloud in clouds)), size))
    for cloud in clouds:
        for _, piece in cloud.pieces(height):
            # Idle threads spin for a while, so ours and those of BLAS would only slow each other down.
            with threads(1):
                block = piece.matrix(buffer[: piece.n_rows])
            yield block


def _sparse_factors(clouds: list[WeightedRows]) -> tuple[Any, Floats, Floats]:
    """Sparse S and thin U and B, such that the clouds' scatters add up to S'S + U B + B'U'."""
    from scipy import sparse

    size = clouds[0].g.shape[1]
    require_memory(6.0 * size * len(clouds), f"the centres of {len(clouds)} groups of width {size}")
    stored, left, right = [], [], []
    for cloud in clouds:
        weight, scale, share = (
            np.broadcast_to(v, cloud.n_rows) for v in (cloud.weight, cloud.data_coef, cloud.penalty_coef)
        )
        terms = cloud.g.sparse_terms(cloud.rows, scale)
        factors = np.column_stack([share, np.full(cloud.n_rows, -1.0)])
        centre = np.array([np.zeros(size) if v is None else v for v in (cloud.penalty_grad, cloud.center)])
        # Columns that most rows store can cancel against the centre, so they are centred explicitly.
        filled = np.bincount(terms.indices, np.repeat(weight, np.diff(terms.indptr)), size) > weight.sum() / 2
        for which in (1, 0):
            terms = terms + sparse.csr_array(factors[:, [which]]) @ sparse.csr_array(centre[[which]] * filled)
        centre *= ~filled
        # Weighting comes last: it rounds, and before the centring it would do so at the size of the offsets.
        root = np.sqrt(weight)
        terms.data *= np.repeat(root, np.diff(terms.indptr))
        factors *= root[:, None]
        stored.append(terms)
        left.append(terms.T @ factors + centre.T @ (factors.T @ factors) / 2)
        right.append(centre)
    return sparse.vstack(stored, format="csr"), np.hstack(left), np.vstack(right)


def _sparse_products(matrix: Any) -> Iterator[tuple[slice, Any]]:
    """matrix' @ matrix, a few rows at a time."""
    transposed = matrix.T.tocsr()
    row_lengths = np.diff(matrix.indptr).astype(np.float64)
    work = np.concatenate([[0], np.cumsum(row_lengths[transposed.indices])])[transposed.indptr]
    start = 0
    while start < transposed.shape[0]:
        stop = max(start + 1, int(np.searchsorted(work, work[start] + PRODUCT_NUMBERS, "right")) - 1)
        yield slice(start, stop), transposed[start:stop] @ matrix
        start = stop


def wide_scatter(cloud: WeightedRows) -> Floats:
    size = cloud.g.shape[1]
    if not cloud.is_mostly_zero():
        from scipy.linalg.blas import dsyrk

        upper: Floats = np.zeros((size, size), order="F")
        for block in _dense_blocks([cloud], size):
            upper = dsyrk(1.0, block.T, 1.0, upper, overwrite_c=True)
        total: Floats = np.add(upper, upper.T, order="C")
        np.fill_diagonal(total, upper.diagonal())
        return total
    stored, left, right = _sparse_factors([cloud])
    total = left @ right
    total = total + total.T
    for rows, product in _sparse_products(stored):
        total[rows] += product.toarray()
    np.fill_diagonal(total, np.maximum(total.diagonal(), 0))
    return total


def _sparse_frobenius(clouds: list[WeightedRows]) -> float:
    stored, left, right = _sparse_factors(clouds)
    # S'S and S S' have one norm, and either may be far cheaper.
    sides = (stored, stored.T.tocsr())
    cheaper = min(sides, key=lambda side: float(np.sum(np.diff(side.indptr).astype(np.float64) ** 2)))
    total = sum(np.sum(product.data**2) for _, product in _sparse_products(cheaper))
    total += 4 * sum(np.sum((stored @ u) * (stored @ b)) for u, b in zip(left.T, right, strict=True))
    inner = right @ left
    return float(max(total + 2 * np.sum((left.T @ left) * (right @ right.T)) + 2 * np.sum(inner * inner.T), 0))


def wide_frobenius(clouds: list[WeightedRows]) -> float:
    if clouds[0].is_mostly_zero():
        return _sparse_frobenius(clouds)
    size, height = clouds[0].g.shape[1], sum(cloud.n_rows for cloud in clouds)
    total = 0.0
    if height < size:
        for block in _dense_blocks(clouds, 1024):
            total += sum(np.sum((block @ other.T) ** 2) for other in _dense_blocks(clouds, 1024))
        return float(total)
    width = min(size, max(1, PRODUCT_NUMBERS // size))
    for start in range(0, size, width):
        strip = sum(block.T @ block[:, start : start + width] for block in _dense_blocks(clouds, width))
        total += np.sum(np.square(strip))
    return float(total)
