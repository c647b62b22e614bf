"""Labels as users have them: numbers, booleans or text."""

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike
from .._core.runtime.arguments import as_array
from .blocks import blocks

FEW_LABELS = 64
NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def as_labels(values: ArrayLike, name: str) -> Array:
    """One label a row, none of them missing."""
    labels = as_array(values, name)
    if labels.dtype.kind in "SU" and isinstance(values, (list, tuple)):
        # NumPy would turn a NaN or a number among strings into text.
        labels = np.array(values, object)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or not labels.size:
        raise ValueError(f"{name} must be one-dimensional and not empty, not of shape {labels.shape}")
    if labels.dtype.kind in "cV":
        raise TypeError(f"{name} must hold real numbers, booleans or text, not {labels.dtype}")
    if labels.dtype.kind == "O":
        kinds = next((text for text in (str, bytes) if isinstance(labels[0], text)), NUMBERS)
        for row, label in enumerate(labels):
            if not isinstance(label, kinds):
                raise ValueError(f"{name}[{row}] is {label!r}; labels must be all numbers or all text, none missing")
        labels = np.array(labels.tolist())
    for place, _ in blocks(None, len(labels) if labels.dtype.kind in "fmM" else 0):
        for row in place.start + np.flatnonzero(~np.isfinite(labels[place]))[:1]:
            raise ValueError(f"{name}[{row}] is {'NaN' if np.isnan(labels[row]) else 'infinite'}")
    return labels


def distinct_labels(labels: Array) -> Array:
    """The sorted distinct labels, found a block at a time, and without sorting the block where they are few."""
    found, rest = np.unique(labels[:1024]), labels[1024:]
    for place, _ in blocks(None, len(rest)):
        block = rest[place]
        if len(found) <= FEW_LABELS:
            new = np.ones(len(block), bool)
            for label in found:
                new &= block != label
            block = block[new]
        found = np.unique(np.concatenate([found, block]))
    return found


def label_codes(labels: Array, known: Array, name: str) -> Array:
    """Each label's place in `known`, which need not be sorted, in the smallest signed type that serves."""
    codes = np.empty(len(labels), np.min_scalar_type(-len(known)))
    order = np.argsort(known)
    ordered = known[order]
    for span, _ in blocks(None, len(labels)):
        block = labels[span]
        if len(known) == 2:
            places = block == known[1]
            strangers = ~places & (block != known[0])
        else:
            places = order[np.minimum(np.searchsorted(ordered, block), len(known) - 1)]
            strangers = known[places] != block
        for row in span.start + np.flatnonzero(strangers)[:1]:
            raise ValueError(f"{name}[{row}] is {labels.item(row)!r}, which is not among {known.tolist()!r:.200}")
        codes[span] = places
    return codes


def encode_labels(values: ArrayLike, name: str) -> tuple[Array, Array]:
    """The sorted distinct labels, and each row's place among them."""
    labels = as_labels(values, name)
    known = distinct_labels(labels)
    return known, label_codes(labels, known, name)
