"""The features that a fitted scikit-learn pipeline gave its last step."""

from __future__ import annotations

import copy
import inspect
from typing import TYPE_CHECKING

from .._core.runtime.aliases import ArrayLike
from ..inputs.matrix import as_rows, is_sparse

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from sklearn.pipeline import Pipeline

# Features that differ by less, beside the size of their column, differ by rounding in float32.
SAME_FEATURES = 1e-4


def refuse(estimator: BaseEstimator, reason: str) -> ValueError:
    return ValueError(f"cannot reproduce the objective of this {type(estimator).__name__}: {reason}")


def _are_same(*features: ArrayLike) -> bool:
    first, second = (as_rows(each, "the pipeline's features")[0] for each in features)
    if first.shape != second.shape:
        return False
    largest = (abs(matrix).max(axis=0) for matrix in (first - second, first))
    gaps, sizes = (row.toarray() if is_sparse(row) else row for row in largest)
    # A column that is nothing but rounding is measured by the others.
    return not (gaps > SAME_FEATURES * sizes + 1e-12 * sizes.max()).any()


def _has_own_fit_transform(step: BaseEstimator) -> bool:
    from sklearn.base import TransformerMixin

    plain = inspect.unwrap(TransformerMixin.fit_transform)
    return inspect.unwrap(getattr(type(step), "fit_transform", plain)) is not plain


def _through(head: Pipeline, X: ArrayLike) -> ArrayLike:
    """`head.transform` would take a last step without fitted attributes for one that was never fitted."""
    for _, step in head.steps:
        X = step.transform(X)
    return X


def _transformed(head: Pipeline, X: ArrayLike, y: ArrayLike) -> ArrayLike:
    """What the steps passed on in `fit`. It works on copies, since they may write into X and move a random state."""
    from sklearn.base import clone
    from sklearn.pipeline import Pipeline

    def fault(cause: str) -> ValueError:
        names = " or ".join(type(step).__name__ for _, step in head.steps)
        return refuse(head, f"{names} {cause}. You can always pass the last step, with the features it was fitted on")

    in_place = any(name.endswith("__copy") and value is False for name, value in head.get_params().items())
    working, given = copy.deepcopy(head), copy.deepcopy(X)
    features = copy.deepcopy(_through(working, given))
    if not _are_same(features, _through(working, copy.deepcopy(X) if in_place else given)):
        raise fault("gives other features each time, or writes into X")
    if in_place or any(_has_own_fit_transform(step) for _, step in head.steps):
        refitted = Pipeline([(name, clone(step, safe=False)) for name, step in head.steps])
        seen = refitted.fit_transform(copy.deepcopy(X), y)
        if not _are_same(seen, _through(refitted, copy.deepcopy(X))):
            raise fault('gave the model other features in `fit` than it gives now (PCA needs svd_solver="full")')
        if in_place and not _are_same(seen, features):
            raise fault("works in place, and X seems to be overwritten. Give `fit` a copy of X")
    return features


def last_step(estimator: BaseEstimator, X: ArrayLike, y: ArrayLike) -> tuple[BaseEstimator, ArrayLike]:
    """The model inside any searches and pipelines, and the features that reach it."""
    from sklearn.pipeline import Pipeline

    if hasattr(estimator, "best_estimator_"):
        return last_step(estimator.best_estimator_, X, y)
    if type(estimator) is not Pipeline:
        return estimator, X
    if steps := [(name, step) for name, step in estimator.steps[:-1] if step not in (None, "passthrough")]:
        X = _transformed(Pipeline(steps), X, y)
    return last_step(estimator.steps[-1][1], X, y)
