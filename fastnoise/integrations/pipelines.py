"""The features that a fitted scikit-learn pipeline gave its last step."""

import copy
import inspect
from typing import Any

import numpy as np

from .._core.aliases import ArrayLike
from ..gradients.foreign import as_native
from ..gradients.matrix import is_sparse

# Features that differ by less, beside the size of their column, differ by rounding in float32.
SAME_FEATURES = 1e-4


def refuse(estimator: Any, reason: str) -> ValueError:
    return ValueError(f"cannot reproduce the objective of this {type(estimator).__name__}: {reason}")


def _are_same(first: ArrayLike, second: ArrayLike) -> bool:
    """Between steps, features may still be text or missing."""
    if is_sparse(first) and is_sparse(second):
        return first.shape == second.shape and not abs(first - second).max() > SAME_FEATURES * abs(first).max()
    if is_sparse(first) or is_sparse(second):
        return False
    try:
        first, second = (np.asarray(as_native(features, "X"), np.float64) for features in (first, second))
    except (TypeError, ValueError):
        return np.array_equal(np.asarray(first, object).astype(str), np.asarray(second, object).astype(str))
    if first.shape != second.shape:
        return False
    sizes = np.max(np.abs(first), axis=0, where=np.isfinite(first), initial=0)
    return bool(
        np.isclose(first, second, rtol=0, atol=SAME_FEATURES * sizes + 1e-12 * np.max(sizes), equal_nan=True).all()
    )


def _has_own_fit_transform(step: Any) -> bool:
    from sklearn.base import TransformerMixin

    plain = inspect.unwrap(TransformerMixin.fit_transform)
    return inspect.unwrap(getattr(type(step), "fit_transform", plain)) is not plain


def _transformed(step: Any, X: ArrayLike, y: ArrayLike) -> ArrayLike:
    """What `step` passed on in `fit`. It works on copies, since it may write into X and move its random state."""
    from sklearn.base import clone

    def reason(cause: str) -> str:
        return f"{cause}. Pass the last step, with the features that it was fitted on"

    working, given = copy.deepcopy(step), copy.deepcopy(X)
    features = working.transform(given)
    if not _are_same(features, working.transform(copy.deepcopy(X))):
        raise refuse(step, reason("it gives other features each time"))
    overwrites = not isinstance(X, (list, tuple)) and not _are_same(X, given)
    if overwrites or _has_own_fit_transform(step):
        refitted = clone(step)
        seen = refitted.fit_transform(copy.deepcopy(X), y)
        if not _are_same(seen, refitted.transform(copy.deepcopy(X))):
            raise refuse(step, reason("it gave the model other features in `fit` than it gives now"))
        if overwrites and not _are_same(seen, features):
            raise refuse(step, "it works in place, and X is not what it was fitted on. Give `fit` a copy of X")
    return features


def last_step(estimator: Any, X: ArrayLike, y: ArrayLike) -> tuple[Any, ArrayLike]:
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
