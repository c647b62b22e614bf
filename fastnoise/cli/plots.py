"""Figures for a paper. `fastnoise.plots` is their public home."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.table import Table

# Okabe and Ito's colours, which most colour-blind readers can tell apart. Dashes and markers serve in grey, and
# where two schemes coincide.
STYLES = {
    "with-replacement": ("#000000", "-", "o"),
    "without-replacement": ("#56B4E9", "-", "s"),
    "reshuffling": ("#0072B2", (0, (1.2, 2.2)), "x"),
    "poisson": ("#D55E00", (0, (5, 1.5)), "^"),
    "importance": ("#009E73", (0, (5, 1.5, 1.2, 1.5)), "D"),
    "stratified": ("#CC79A7", (0, (2.5, 1.2)), "v"),
}
OTHER_STYLE = ("#777777", "-", "+")
INCHES = (5.5, 3.6)
NOISE = r"$\mathrm{E}\,\Vert\mathrm{noise}\Vert^2$"


def _axes(ax: Any, x: str, y: str) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=INCHES, layout="constrained")[1]
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def _log_scale(ax: Any, values: Any) -> None:
    """A logarithmic y axis, on which zeros are not drawn; unless there is nothing else to draw."""
    if np.any(np.asarray(values, float) > 0):
        ax.set_yscale("log", nonpositive="mask")


def _positive(values: Any) -> Any:
    return np.where(values > 0, values, np.nan) if np.any(values > 0) else values


def _table(columns: Mapping[str, Any], *needed: str) -> Table:
    table = Table(columns)
    if lacking := [name for name in needed if name not in table]:
        raise ValueError(f"table lacks {', '.join(lacking)}; its columns are {', '.join(table)}")
    if not table.height:
        raise ValueError("table has no rows")
    return table


def _legend(ax: Any, keys: list[tuple[str, dict[str, Any]]], **place: Any) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], label=label, **style) for label, style in keys]
    ax.legend(handles=handles, frameon=False, fontsize="small", handlelength=3, labelspacing=0.35, **place)


def plot_noise(table: Mapping[str, Any], *, x: str = "batch_size", ax: Any = None) -> Any:
    """Draw the noise of each scheme against the column `x`, and return the matplotlib axes.

    `table` is a result of `noise_sweep`, or any mapping of columns with `scheme`, `exact` and `x`. The exact
    noise is a line; a `measured` column adds points, and `error` their bars of two standard errors. Of `n`, `point`
    and `batch_size`, only `x` may vary: choose the others with `table.where`.
    """
    table = _table(table, "scheme", "exact", x)
    for name in ("n", "point", "batch_size"):
        if name != x and name in table and len(set(table[name])) > 1:
            raise ValueError(
                f"table has several values of {name}; choose one, as in table.where({name}={table[name][-1]})"
            )
    ax = _axes(ax, {"batch_size": "batch size $B$", "n": "rows $N$"}.get(x, x), NOISE)
    keys = []
    for scheme in dict.fromkeys(table["scheme"]):
        rows, (colour, dashes, marker) = table.where(scheme=scheme), STYLES.get(scheme, OTHER_STYLE)
        order = np.argsort(rows[x])
        line = {"color": colour, "linestyle": dashes, "linewidth": 1.3}
        point = {
            "color": colour,
            "marker": marker,
            "markersize": 4.5,
            "markerfacecolor": "none",
            "markeredgewidth": 0.9,
        }
        # A single value makes no line.
        alone = {"marker": "_", "markersize": 14} if rows.height == 1 else {}
        ax.plot(rows[x][order], _positive(rows["exact"])[order], label=scheme, **line, **alone)
        if "measured" in rows:
            errors = 2 * rows["error"] if "error" in rows else None
            measured = np.where(rows["exact"] > 0, rows["measured"], np.nan)
            ax.errorbar(rows[x], measured, errors, linestyle="none", elinewidth=0.8, **point)
        keys.append(
            (scheme.replace("-", " ").replace("poisson", "Poisson"), line | (point if "measured" in rows else {}))
        )
    ax.set_xscale("linear" if x == "point" else "log")
    _log_scale(ax, table["exact"])
    title = "lines: exact, points: measured" if "measured" in table else None
    _legend(ax, keys, title=title, title_fontsize="small", alignment="left")
    return ax


def save(path: Path, draw: Any, *arguments: Any, **options: Any) -> None:
    """Draw to a file, with no window and with none of pyplot's state."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=INCHES, layout="constrained")
    draw(*arguments, ax=figure.add_subplot(), **options)
    # Many publishers refuse Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        figure.savefig(path, dpi=200)
