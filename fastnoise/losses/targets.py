"""Each kind of target, checked and encoded for the core."""

from typing import NamedTuple

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike
from .._core.runtime.arguments import as_floats
from ..inputs.labels import as_labels, distinct_labels, label_codes
from ..inputs.mapped import mapped_file


class Targets(NamedTuple):
    encoded: Array  # as the core reads them
    given: Array
    classes: Array | None = None
    margins: int = 1  # for each row


def _kept(labels: Array) -> Array:
    """A copy, which stays true to the encoded labels. Those in a file are borrowed, and go to workers by reference."""
    if mapped_file(labels) is None:
        labels = labels.copy()
        labels.setflags(write=False)
    return labels


def real_targets(y: ArrayLike, classes: ArrayLike) -> Targets:
    if classes is not None:
        raise ValueError("classes is for classification losses only")
    values = as_floats(y, "y")
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"y must be one-dimensional, not of shape {values.shape}")
    return Targets(values, values)


def nonnegative_targets(y: ArrayLike, classes: ArrayLike, loss: str, allows_zero: bool = True) -> Targets:
    targets = real_targets(y, classes)
    least = targets.encoded.min(initial=1)
    if least < 0 or (least == 0 and not allows_zero):
        row = np.argmax(targets.encoded < 0 if allows_zero else targets.encoded <= 0)
        domain = "of at least 0" if allows_zero else "above 0"
        raise ValueError(f"y[{row}] is {targets.encoded[row]}, but {loss} needs targets {domain}")
    return targets


def _labels_and_classes(y: ArrayLike, classes: ArrayLike) -> tuple[Array, Array]:
    labels = as_labels(y, "y")
    if classes is None:
        known = distinct_labels(labels)
        if len(known) == 1:
            raise ValueError(f"y has only the label {known.item(0)!r}; name all the classes with classes=")
        return labels, known
    known = as_labels(classes, "classes").copy()
    if len(known) < 2 or len(distinct_labels(known)) < len(known):
        raise ValueError(f"classes must be two or more distinct labels, not {known.tolist()!r:.200}")
    if (known.dtype.kind in "SUT") != (labels.dtype.kind in "SUT"):
        raise TypeError(f"y has labels like {labels.item(0)!r}, but classes are {known.tolist()!r:.200}")
    return labels, known


def binary_targets(y: ArrayLike, classes: ArrayLike) -> Targets:
    labels, known = _labels_and_classes(y, classes)
    if len(known) > 2:
        raise ValueError(
            f"{'y' if classes is None else 'classes'} has {len(known)} labels, starting {known[:3].tolist()}, but "
            'this loss takes two; use "softmax" for more classes, or "quadratic" for numbers'
        )
    signs = label_codes(labels, known, "y")
    signs *= 2
    signs -= 1
    return Targets(signs, _kept(labels), known)


def class_targets(y: ArrayLike, classes: ArrayLike) -> Targets:
    labels, known = _labels_and_classes(y, classes)
    if classes is None and known.dtype.kind == "f" and len(known) > 2 and (known % 1).any():
        raise ValueError(f"y holds fractions such as {known[known % 1 != 0][0]}; if they are labels, pass classes=")
    codes = label_codes(labels, known, "y")
    return Targets(codes if codes.dtype == np.int8 else codes.astype(np.float64), _kept(labels), known, len(known))
