"""One running check for every named result of the theory."""

import difflib
from collections.abc import Iterable

from ...analysis.report import Report
from . import descent, exact_moments, noise_bounds, reduction, streams
from .comparisons import verdict

_CHECKS = {
    name: check
    for topic in (exact_moments, reduction, noise_bounds, streams, descent)
    for name, check in topic.checks.items()
}
CHECK_NAMES = tuple(_CHECKS)


def _chosen(names: str | Iterable[str]) -> list[str]:
    if not isinstance(names, Iterable):
        raise TypeError(f"names must be a check's name or a list of them, not {type(names).__name__}")
    chosen = [names] if isinstance(names, str) else list(names)
    if not chosen:
        raise ValueError("names is empty; leave it out to run every check")
    for name in chosen:
        if name not in CHECK_NAMES:
            close = difflib.get_close_matches(str(name), CHECK_NAMES)
            hint = f"the closest are {', '.join(close)}" if close else f"the checks are {', '.join(CHECK_NAMES)}"
            raise ValueError(f"there is no check named {name!r}; {hint}")
    return list(dict.fromkeys(chosen))


def verify_all(names: str | Iterable[str] | None = None) -> Report:
    """Compare the library's formula for each named result, or for those in `names`, with an independent route.

    The routes are a list of all batches, seeded real draws, or an exact recursion, so every run gives the same
    report. Each check tries several cases and shows the one that came closest to failing. For an inequality,
    `expected` is the bound, so its ratio to `observed` is how tight it is.
    """
    return Report(tuple(verdict(name, _CHECKS[name]()) for name in (CHECK_NAMES if names is None else _chosen(names))))


__all__ = ["CHECK_NAMES", "verify_all"]
