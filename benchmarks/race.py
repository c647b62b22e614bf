"""A job is a class. Each contender is a method that prepares, untimed, and returns the call to time."""

import contextlib

import numpy as np

OURS = "fastnoise"
READERS = ("reading", "blas_reading", "gathering")
JOBS = []
NOTES = []


def contender(method):
    method.is_contender = True
    return method


class Job:
    """`target` is the speed-up wanted over the fastest peer, apart from those with a target in `apart`."""

    title = ""
    target = 1.0
    apart = None
    tolerance = 1e-8
    cell = None  # its row and column, for jobs that print as a grid
    once = False  # for jobs that take many seconds

    def __init__(self, **settings):
        vars(self).update(settings)
        self.settings = settings

    @classmethod
    def enter(cls, **settings):
        JOBS.append(cls(**settings))

    def fresh(self):
        """A copy with its data built, so that only one job's data is held at a time."""
        job = type(self)(**self.settings)
        job.cleanup = contextlib.ExitStack()
        job.prepare()
        return job

    def prepare(self):
        pass

    @property
    def name(self):
        return self.title.format(**{key: short(value) for key, value in self.settings.items()})

    def contenders(self):
        names = [name for name in dir(type(self)) if hasattr(getattr(type(self), name), "is_contender")]
        return sorted(names, key=lambda name: (name != OURS, name))

    def check(self, name, answer):
        """By default, every contender must give our answer."""
        if name not in READERS:
            np.testing.assert_allclose(answer, getattr(self, OURS)()(), rtol=self.tolerance, atol=self.tolerance / 100)

    def scale(self, name):
        """How many times its timed call a contender would need for the whole job."""
        return 1


def short(value):
    """1e6 for 1000000 and 2^62 for that power, as titles have them."""
    if isinstance(value, int) and value >= 10_000:
        if value & (value - 1) == 0:
            return f"2^{value.bit_length() - 1}"
        if len(str(value).rstrip("0")) == 1:
            return f"{str(value)[0]}e{len(str(value)) - 1}"
    return value
