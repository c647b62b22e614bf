"""`fastnoise verify`."""

import argparse
import dataclasses
import json

from ..theory.catalogue import CHECK_NAMES, verify_all
from .output import Output

SUMMARY = "Check every named result of the theory against an independent route."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="the results to check (default: all)")
    parser.add_argument("--list", action="store_true", help="print all the names instead")


def run(options: argparse.Namespace) -> int:
    if options.list:
        print(json.dumps({"names": list(CHECK_NAMES)}, indent=1) if options.json else "\n".join(CHECK_NAMES))
        return 0
    report = verify_all(options.names or None)
    fields = {"checks": [dataclasses.asdict(check) for check in report.checks], "passed": report.passed}
    Output(blocks=[str(report)], fields=fields).show(options.json)
    return 0 if report.passed else 1
