"""The risk and the point that a command works on, from its options."""

import argparse
import math
import unicodedata

import numpy as np

from .._core.runtime.aliases import Array, Floats
from .._core.runtime.resources import require_memory
from ..inputs.labels import distinct_labels
from ..risks.base import Risk
from ..risks.linear import LinearRisk
from .output import Output, plural, quoted
from .reading import FORMATS_OF_OPTION, flag, read_dataset, read_numbers
from .reading.dataset import Dataset

GENERATED_ROWS, GENERATED_FEATURES = 4096, 16
MOST_CLASSES = 100


def refuse_file_options(options: argparse.Namespace) -> None:
    for option in ("format", *FORMATS_OF_OPTION):
        if option != "features" and getattr(options, option) is not None:
            raise ValueError(f"{flag(option)} needs a FILE")


def _generated(options: argparse.Namespace) -> Dataset:
    """Two classes of unequal size, in rows of unequal length, so that the schemes differ."""
    refuse_file_options(options)
    n, width, rng = GENERATED_ROWS, options.features or GENERATED_FEATURES, np.random.default_rng(options.seed)
    require_memory(3.0 * n * width, f"{n} x {width} generated numbers")
    y = (rng.random(n) < 0.25).astype(np.int8)
    centres = 1 + 0.12 * rng.normal(size=(2, width))
    X = (centres[y] + 0.7 * rng.normal(size=(n, width))) * rng.lognormal(sigma=0.5, size=(n, 1))
    return Dataset(X / np.sqrt(width), y, "generated labels")


def _refuse_stray_labels(y: Array) -> None:
    """A misspelt label would become a class of its own, and a column of names a class for each row."""
    labels, sizes = np.unique(y, return_counts=True)
    remedy = "correct it or choose another --target, or pass --loss softmax if every value is a class"
    if len(labels) > MOST_CLASSES:
        raise ValueError(f"the target is text with {len(labels):,} different values; {remedy}")
    spellings: dict[str, str] = {}
    for label in labels.tolist():
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)) != label:
            raise ValueError(f"the target has both {other!a} and {label!a}; {remedy}")
    if sizes.min() == 1:
        raise ValueError(f"the target is {quoted(labels[sizes.argmin()].item())} in only one row; {remedy}")


def _suited_loss(y: Array) -> tuple[str, str]:
    """The loss that a target suggests, and why."""
    is_text = y.dtype.kind not in "biuf"
    # Sorting a long column of measurements would be slow, and its start already shows what it is.
    if is_text or len(distinct_labels(y[: 100 * MOST_CLASSES])) <= MOST_CLASSES:
        labels = distinct_labels(y)
        if len(labels) == 1:
            raise ValueError(f"the target is {labels[0].item()!r} in every row; choose another --target, or a --loss")
        if len(labels) == 2:
            return "logistic", "the target has two values"
        if is_text:
            _refuse_stray_labels(y)
            return "softmax", "the target is text"
        if labels[0] in (0, 1) and (np.diff(labels) == 1).all() and len(labels) <= min(MOST_CLASSES, len(y) / 2):
            return "softmax", f"the target counts from {labels[0]:g} to {labels[-1]:g}, as classes do"
    return "quadratic", "the target is numeric"


def describe_model(output: Output, loss: str, reason: str, options: argparse.Namespace) -> None:
    terms = [f"{name} = {value:g}" for name in ("l2", "l1") if (value := getattr(options, name))] or ["no penalty"]
    terms.append("with an intercept" if options.intercept else "no intercept")
    output.line("loss", f"{loss}, as {reason}; --loss chooses another" if reason else loss, loss=loss)
    output.line("model", ", ".join(terms), l2=options.l2, l1=options.l1, intercept=options.intercept)


def load_risk(options: argparse.Namespace, output: Output) -> LinearRisk:
    """The risk that the options ask for. What was read and chosen goes into `output`."""
    form, data = ("generated", _generated(options)) if options.file is None else read_dataset(options.file, options)
    n, width = data.X.shape
    source = f"generated with seed {options.seed}" if options.file is None else f"{options.file} ({form})"
    output.line(
        "data",
        f"{source}, {plural(n, 'row')}, {plural(width, 'feature')}",
        file=options.file and str(options.file),
        format=form,
        rows=n,
        features=width,
        feature_names=data.feature_names,
        notes=[],
    )
    for note in data.notes:
        output.note(note)
    loss, reason = (options.loss, "") if options.loss else _suited_loss(data.y)
    try:
        risk = LinearRisk(data.X, data.y, loss, l2=options.l2, l1=options.l1, intercept=options.intercept)
    except (ValueError, TypeError) as error:
        cause = str(error).partition(";")[0]
        raise ValueError(f"the {loss} loss cannot take this target: {cause}; see --target and --loss") from None
    classes, meaning = risk.classes, ""
    if classes is not None:
        first, last = (f"{label:g}" if isinstance(label, float) else repr(label) for label in classes[[0, -1]].tolist())
        meaning = f" ({len(classes)} classes)" if len(risk.w_shape) > 1 else f" ({last} is positive, {first} negative)"
    output.line("target", data.target + meaning, target=data.target.partition(", the last")[0], classes=classes)
    describe_model(output, loss, reason, options)
    return risk


def _read_points(options: argparse.Namespace, shape: tuple[int, ...], many: bool) -> Floats:
    given = read_numbers(path := options.weights)
    if given.dtype.kind not in "biuf" or not np.isfinite(given).all():
        raise ValueError(f"{path}: every weight must be a finite real number")
    forms = (shape, (math.prod(shape),))
    is_one = given.squeeze().shape in [tuple(length for length in form if length > 1) for form in forms]
    if not (is_one or (many and given.size and given.shape[1:] in forms)):
        hint = ", the intercept last" if options.intercept else "; --intercept adds one at the end"
        raise ValueError(f"{path} has shape {given.shape}, but w must have shape {shape}{hint}")
    return np.array(given, np.float64).reshape(-1, *shape)


def load_points(
    risk: Risk, options: argparse.Namespace, output: Output, label: str = "w", many: bool = False
) -> Floats:
    """The w that the options ask for, along a first axis. With `many`, a file may hold several."""
    size = math.prod(risk.w_shape)
    require_memory(16.0 * size, f"working with {plural(size, 'weight')}")
    points: Floats
    if options.minimize:
        points, source = risk.minimize()[None], "the minimiser"
    elif options.weights is None:
        points, source = np.zeros((1, *risk.w_shape)), "zero"
    else:
        points, source = _read_points(options, risk.w_shape, many), str(options.weights)
    detail = f", {len(points):,} points" if len(points) > 1 else f", of norm {math.hypot(*points.ravel()):.6g}"
    output.line(label, source + detail * bool(points.any()), w_source=source)
    return points
