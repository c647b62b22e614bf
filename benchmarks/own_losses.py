"""Users' losses beside the built-in one with the same formula."""

from types import MappingProxyType

import numba
import numpy as np

import fastnoise as fn

from .problems import make_problem
from .race import Job, contender


def value(margin, y):
    return np.log1p(np.exp(-y * margin))


def derivative(margin, y):
    return -y / (1 + np.exp(y * margin))


class OwnLoss(Job):
    title = "`moments` of {n} x 50, logistic loss written for {form}"
    slowdowns = MappingProxyType({"Numba": 1.5, "NumPy": 3})

    @property
    def target(self):
        return 1 / self.slowdowns[self.form]

    def prepare(self):
        self.X, self.y, self.w = make_problem(self.n, 50)

    def variance(self, loss):
        risk = fn.LinearRisk(self.X, self.y, loss)
        return lambda: fn.moments(risk.gradients(self.w)).variance

    @contender
    def fastnoise(self):
        wrap = numba.cfunc("float64(float64, float64)") if self.form == "Numba" else lambda function: function
        return self.variance(fn.Loss(wrap(value), wrap(derivative)))

    @contender
    def built_in(self):
        return self.variance("logistic")


for form in OwnLoss.slowdowns:
    for n in (20_000, 2_000_000):
        OwnLoss.enter(form=form, n=n)
