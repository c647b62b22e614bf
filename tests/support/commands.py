"""Running the command in this process, and in one of its own."""

import contextlib
import io
import json
import subprocess
import sys

from fastnoise.cli import main

QUICK = ("--schemes", "with-replacement", "--batch-sizes", "1", "--batches", "2")


def run(*arguments):
    """The exit status, the output and the errors."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def result(*arguments):
    status, out, err = run(*arguments, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


def complaint(*arguments):
    """The one line that a mistake prints."""
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert err.startswith("fastnoise: ") and err.count("\n") == 1
    return err


def start(*arguments, without=()):
    """A process that runs the command as if the libraries `without` were not installed."""
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({without!r})); "
    command = [sys.executable, "-c", hide + "runpy.run_module('fastnoise', run_name='__main__')", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
