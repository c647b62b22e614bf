"""Values as they are typed, and the options that several commands share."""

import argparse
import decimal
import math
from collections.abc import Sequence
from pathlib import Path

from ..analysis.swept_schemes import SCHEMES


def whole(text: str, least: int = 0) -> int:
    """A whole number, which may be written as 1e6."""
    try:
        value = decimal.Decimal(text)
        if least <= value < 2**63 and value == int(value):
            return int(value)
    except decimal.InvalidOperation:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to 2^63 - 1")


def count(text: str) -> int:
    return whole(text, 1)


def several(text: str) -> int:
    """A standard error takes two samples."""
    return whole(text, 2)


def counts(text: str) -> list[int]:
    return sorted({count(word) for word in text.split(",")})


def amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")


def scheme(text: str) -> str:
    if text not in SCHEMES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(SCHEMES)}")
    return text


def schemes(text: str) -> list[str]:
    return list(SCHEMES) if text == "all" else [scheme(word.strip()) for word in dict.fromkeys(text.split(","))]


def picture(text: str) -> Path:
    """A file to plot to. It is checked now, so that no long work ends in a plot that cannot be saved."""
    from matplotlib.backend_bases import FigureCanvasBase

    path = Path(text)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise argparse.ArgumentTypeError(f"{text!r} must end in the type of a picture, such as .pdf, .png or .svg")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def add_schemes(parser: argparse.ArgumentParser, default: Sequence[str]) -> None:
    parser.add_argument(
        "--schemes",
        type=schemes,
        default=list(default),
        metavar="A,B",
        help=f"all, or some of {', '.join(SCHEMES)} (default: "
        f"{'all' if len(default) == len(SCHEMES) else ','.join(default)})",
    )


def add_plot(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--plot", type=picture, metavar="FILE", help=f"draw {what} to a .pdf, .png or .svg file")
