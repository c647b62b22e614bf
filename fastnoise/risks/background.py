"""Keeps Ctrl-C working during one long call into LAPACK or HiGHS, neither of which looks for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def interruptibly(work: Callable[[], T]) -> T:
    """Waits for `work`, which must release the GIL and change nothing. After Ctrl-C it runs on, unheeded."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Python would wait at exit for an executor's thread.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while thread.is_alive():
        # A signal that reaches another thread does not end a wait.
        thread.join(0.1)
    return outcome.result()
