"""The features that a fitted scikit-learn pipeline gave its last step."""

from __future__ import annotations

import contextlib
import copy
import inspect
from typing import TYPE_CHECKING

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike
from ..inputs.foreign import as_native
from ..inputs.matrix import is_sparse

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# Features that differ by less, beside the size of their column, differ by rounding in float32.
SAME_FEATURES = 1e-4


def refuse(estimator: BaseEstimator, reason: str) -> ValueError:
    return ValueError(f"cannot reproduce the objective of this {type(estimator).__name__}: {reason}")


def _are_same(first: ArrayLike, second: ArrayLike) -> bool:
    """Between steps, features may still be text or missing."""
    with contextlib.suppress(TypeError):
        first, second = as_native(first, "X"), as_native(second, "X")
    if is_sparse(first) and is_sparse(second):
        first, second = first.tocsr(), second.tocsr()
        return first.shape == second.shape and not abs(first - second).max() > SAME_FEATURES * abs(first).max()
    if is_sparse(first) or is_sparse(second):
        return False
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape:
        return False
    columns = zip(*(features.reshape(len(features), -1).T for features in (first, second)), strict=True)
    if first.dtype.kind in "biuf" and np.array_equal(first, second):
        return True
    # A column that is nothing but rounding is measured by the others.
    floor = 1e-12 * float(np.nanmax(np.abs(first), initial=0)) if first.dtype.kind == "f" else 0.0
    return all(_are_same_columns(ours, theirs, floor) for ours, theirs in columns)


def _are_same_columns(first: Array, second: Array, floor: float) -> bool:
    try:
        first, second = first.astype(np.float64), second.astype(np.float64)
    except (TypeError, ValueError):
        return np.array_equal(first.astype(str), second.astype(str))
    size = np.max(np.abs(first), where=np.isfinite(first), initial=0)
    return np.allclose(first, second, rtol=0, atol=SAME_FEATURES * size + floor, equal_nan=True)


def _has_own_fit_transform(step: BaseEstimator) -> bool:
    from sklearn.base import TransformerMixin

    plain = inspect.unwrap(TransformerMixin.fit_transform)
    return inspect.unwrap(getattr(type(step), "fit_transform", plain)) is not plain


def _transformed(step: BaseEstimator, X: ArrayLike, y: ArrayLike) -> ArrayLike:
    """What `step` passed on in `fit`. It works on copies, since it may write into X and move its random state."""
    from sklearn.base import clone
    from sklearn.preprocessing import FunctionTransformer

    def reason(cause: str) -> str:
        return f"{cause}. You can always pass the last step, with the features that it was fitted on"

    working, given = copy.deepcopy(step), copy.deepcopy(X)
    features = working.transform(given)
    overwrites = not isinstance(X, (list, tuple)) and not _are_same(X, given)
    del given
    if not _are_same(features, working.transform(copy.deepcopy(X))):
        raise refuse(step, reason("it gives other features each time"))
    if overwrites and isinstance(step, FunctionTransformer):
        raise refuse(step, reason("its function works in place, so `fit` may have overwritten X"))
    if overwrites or _has_own_fit_transform(step):
        refitted = clone(step, safe=False)
        seen = refitted.fit_transform(copy.deepcopy(X), y)
        if not _are_same(seen, refitted.transform(copy.deepcopy(X))):
            hint = ', as it does unless svd_solver="full"' if hasattr(step, "svd_solver") else ""
            raise refuse(step, reason(f"it gave the model other features in `fit` than it gives now{hint}"))
        if (overwrites or getattr(step, "copy", None) is False) and not _are_same(seen, features):
            raise refuse(step, reason("it works in place, and X seems to be overwritten. Give `fit` a copy of X"))
    return features


def last_step(estimator: BaseEstimator, X: ArrayLike, y: ArrayLike) -> tuple[BaseEstimator, ArrayLike]:
    """The model inside any searches and pipelines, and the features that reach it."""
    from sklearn.pipeline import Pipeline

    if hasattr(estimator, "best_estimator_"):
        return last_step(estimator.best_estimator_, X, y)
    if type(estimator) is not Pipeline:
        return estimator, X
    for _, step in estimator.steps[:-1]:
        if step not in (None, "passthrough"):
            X = _transformed(step, X, y)
    return last_step(estimator.steps[-1][1], X, y)
