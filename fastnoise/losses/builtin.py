"""What is known about each loss, apart from its formula, which is in the core."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike
from .._core.runtime.arguments import as_floats
from ..inputs.labels import as_labels, distinct_labels, label_codes
from ..inputs.matrix import mapped_file


class Targets(NamedTuple):
    encoded: Array  # as the core reads them
    classes: Array | None = None
    margins: int = 1  # for each row
    dtype: "np.dtype[Any] | None" = None  # of the labels
    mapped: Array | None = None  # labels in a file stay borrowed, so that they go to workers by reference

    @property
    def given(self) -> Array:
        """Labels are decoded from the risk's own copy, so they stay the ones that it computes with."""
        if self.classes is None:
            return self.encoded
        if self.mapped is not None:
            return self.mapped
        labels: Array = self.classes[np.maximum(self.encoded, 0).astype(np.intp)].astype(self.dtype, copy=False)
        labels.setflags(write=False)
        return labels


def _class_labels(labels: Array, encoded: Array, classes: Array, margins: int) -> Targets:
    return Targets(encoded, classes, margins, labels.dtype, None if mapped_file(labels) is None else labels)


def _real_targets(y: ArrayLike, classes: ArrayLike) -> Targets:
    if classes is not None:
        raise ValueError("classes is for classification losses only")
    values = as_floats(y, "y")
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"y must be one-dimensional, not of shape {values.shape}")
    return Targets(values)


def _count_targets(y: ArrayLike, classes: ArrayLike) -> Targets:
    targets = _real_targets(y, classes)
    if targets.encoded.min(initial=0) < 0:
        row = np.argmax(targets.encoded < 0)
        raise ValueError(f"y[{row}] is {targets.encoded[row]}, but the Poisson loss needs targets of at least 0")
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


def _binary_targets(y: ArrayLike, classes: ArrayLike) -> Targets:
    labels, known = _labels_and_classes(y, classes)
    if len(known) > 2:
        raise ValueError(
            f"{'y' if classes is None else 'classes'} has {len(known)} labels, starting {known[:3].tolist()}, but "
            'this loss takes two; use "softmax" for more classes, or "quadratic" for numbers'
        )
    signs = label_codes(labels, known, "y")
    signs *= 2
    signs -= 1
    return _class_labels(labels, signs, known, 1)


def _class_targets(y: ArrayLike, classes: ArrayLike) -> Targets:
    labels, known = _labels_and_classes(y, classes)
    if classes is None and known.dtype.kind == "f" and len(known) > 2 and (known % 1).any():
        raise ValueError(f"y holds fractions such as {known[known % 1 != 0][0]}; if they are labels, pass classes=")
    codes = label_codes(labels, known, "y")
    return _class_labels(labels, codes if codes.dtype == np.int8 else codes.astype(np.float64), known, len(known))


def _logistic_escape(signs: Array, classes: int) -> tuple[Array, Array]:
    return np.arange(len(signs)), signs[:, None]


def _poisson_escape(counts: Array, classes: int) -> tuple[Array, Array]:
    """No margin may rise, and only that of a zero count may fall."""
    rows = np.concatenate([np.arange(len(counts)), np.flatnonzero(counts)])
    return rows, np.where(np.arange(len(rows)) < len(counts), -1, 1)[:, None]


def _softmax_escape(codes: Array, classes: int) -> tuple[Array, Array]:
    """No rival may gain on a row's own class."""
    rows, rivals = np.nonzero(codes[:, None] != np.arange(classes))
    units = np.eye(classes, dtype=np.int8)
    return rows, units[codes[rows].astype(np.intp)] - units[rivals]


class LossSpec(NamedTuple):
    formula: str  # its name in the core
    read_targets: Callable[[ArrayLike, ArrayLike], Targets]
    curvature: float  # the most that the second derivative in the margin can be
    jump: float = 0.0  # of the first derivative, at a kink
    kink: float | None = 0.0  # the formula's parameter; None if the user sets it
    bounded_slope: bool = True  # whether the first derivative has a bound that holds for all margins
    affine: bool = False  # whether the first derivative is affine in the margin
    # For a loss that never reaches its infimum. From encoded targets and the number of margins it gives `rows` and
    # `signs`: no loss rises without end just if signs[k] · (the change in the margins of rows[k]) >= 0 for all k.
    escape: Callable[[Array, int], tuple[Array, Array]] | None = None


LOSSES = {
    "quadratic": LossSpec("quadratic", _real_targets, 2.0, bounded_slope=False, affine=True),
    "huber": LossSpec("huber", _real_targets, 2.0, kink=None),
    "poisson": LossSpec("poisson", _count_targets, np.inf, bounded_slope=False, escape=_poisson_escape),
    "logistic": LossSpec("logistic", _binary_targets, 0.25, escape=_logistic_escape),
    "hinge": LossSpec("hinge", _binary_targets, 0.0, jump=1.0, kink=1.0),
    "perceptron": LossSpec("hinge", _binary_targets, 0.0, jump=1.0),
    "squared_hinge": LossSpec("squared_hinge", _binary_targets, 2.0, bounded_slope=False),
    "softmax": LossSpec("softmax", _class_targets, 0.5, escape=_softmax_escape),
}


def loss_spec(name: object) -> LossSpec:
    if not isinstance(name, str) or name not in LOSSES:
        raise ValueError(f"loss must be one of {', '.join(LOSSES)}, not {name!r}")
    return LOSSES[name]
