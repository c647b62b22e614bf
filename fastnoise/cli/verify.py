"""Check every named result of the theory against an independent route."""

import argparse
import dataclasses
import difflib
import json

from .output import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="the results to check (default: all)")
    parser.add_argument("--list", action="store_true", help="print the names instead")


def run(options: argparse.Namespace) -> int:
    from ..theory.catalogue import CHECK_NAMES, verify_all

    for name in options.names:
        if name not in CHECK_NAMES:
            near = "".join(f"did you mean {guess}? " for guess in difflib.get_close_matches(name, CHECK_NAMES, 1))
            raise ValueError(f"there is no check {name!r}; {near}--list names them all")
    if options.list:
        names = options.names or list(CHECK_NAMES)
        print(json.dumps({"names": names}, indent=1) if options.json else "\n".join(names))
        return 0
    report = verify_all(options.names or None)
    fields = {"checks": [dataclasses.asdict(check) for check in report.checks], "passed": report.passed}
    Output(blocks=[str(report)], fields=fields).show(options.json)
    return 0 if report.passed else 1
