"""Sweeps over losses, risks and samplers that have parameters or that users wrote."""

import numpy as np
import pytest

import fastnoise as fn
from fastnoise.sweeps.fingerprints import fingerprint

DATA = """
from scipy import LowLevelCallable
X, W = np.random.default_rng(0).normal(size=(30, 3)), np.full(3, 0.1)
Y = np.arange(1, 31) / 10
def linear(loss, **options): return fn.LinearRisk(X, Y, loss, **options)
"""
CFUNC = "import numba\nK = @@\n@numba.cfunc('float64(float64, float64)')\ndef slope(m, y): return K * (m - y)\n"
SUBCLASS = """
class Scaled(fn.Loss):
    def __init__(self, k): self.k, self.calls = k, []
    def derivative(self, m, y): return self.k * (m - y) * {}
"""
OWN_RISK = """
class Distance(fn.Risk):
    n, w_shape = 30, (3,)
    def __init__(self, k): self.k, self.lock = k, threading.Lock()
    def value(self, w): return self.k * ((w - X) ** 2).sum(1).mean() / 2
    def gradients(self, w): return fn.Gradients.from_derivatives(w - X, np.full(30, self.k * {}))
    def gradient(self, w, indices=None, **options): return self.k * (w - X).mean(0)
"""
# Each defines `make(k)`, whose risk is another for k = 1 and 2, and may change with @@.
RISKS = {
    "Huber": "make = lambda k: linear(fn.Huber(k * @@))",
    "Tweedie": "make = lambda k: linear(fn.Tweedie(1 + k * @@ / 5))",
    "Quantile": "make = lambda k: linear(fn.Quantile(k * @@ / 5))",
    "offset": "make = lambda k: linear('quadratic', offset=Y * k * @@ / 5)",
    "function": "make = lambda k: linear(fn.Loss(derivative=lambda m, y: @@ * k * (m - y)))",
    "global": "K = @@\nmake = lambda k: linear(fn.Loss(derivative=lambda m, y: K * k * (m - y)))",
    "cfunc": CFUNC + "make = lambda k: linear(fn.Loss(derivative=slope), l2=k)",
    "address": CFUNC + "make = lambda k: linear(fn.Loss(derivative=LowLevelCallable(slope.ctypes)), l2=k)",
    "loss's attribute": SUBCLASS.format(1) + "make = lambda k: linear(Scaled(k * @@))",
    "loss's method": SUBCLASS.format("@@") + "make = lambda k: linear(Scaled(k))",
    "risk's attribute": OWN_RISK.format(1) + "make = lambda k: Distance(k * @@)",
    "risk's method": OWN_RISK.format("@@") + "make = Distance",
}
NOISE = "fn.moments({}.gradients(W)).variance"


def resumes(lab, capsys, text, sweep):
    """Whether the script is taken for itself, and its other version is not mixed with it."""
    first = sweep(lab.load(text.replace("@@", "1")), lab.path)
    assert sweep(lab.load(text.replace("@@", "1")), lab.path) == first
    said = capsys.readouterr().err
    assert "reused" in said and "reused 0" not in said and "all points" not in said
    lab.make_first_quickest()
    script, before = lab.load(text.replace("@@", "2")), lab.path.read_bytes()
    fresh = sweep(script, None)
    assert fresh != first
    try:
        return sweep(script, lab.path) == fresh
    except ValueError as error:
        return "another sweep" in str(error) and lab.path.read_bytes() == before


@pytest.mark.parametrize("kind", RISKS)
def test_a_noise_sweep(lab, capsys, kind):
    def sweep(script, path):
        options = {"schemes": ["poisson", "importance", "stratified"], "strata": np.arange(30) % 2, "batches": 5}
        return fn.noise_sweep(script.make(1), script.W, batch_sizes=4, path=path, rng=0, **options)

    assert resumes(lab, capsys, DATA + RISKS[kind], sweep)


@pytest.mark.parametrize("kind", RISKS)
@pytest.mark.parametrize(
    "use",
    [
        f"grid = [None, make(1)]\nf = lambda a: dict(x=1 if a is None else {NOISE.format('a')})",
        f"grid, risk = [0, 1], make(1)\nf = lambda a: dict(x=1 if a == 0 else {NOISE.format('risk')})",
    ],
    ids=["grid", "variable"],
)
def test_a_sweep(lab, capsys, kind, use):
    def sweep(script, path):
        return fn.sweep(script.f, {"a": script.grid}, path=path)["x"].tolist()

    assert resumes(lab, capsys, f"{DATA}{RISKS[kind]}\n{use}", sweep)


def test_the_noise_of_a_users_loss_is_that_of_its_gradients(lab):
    script = lab.load(DATA + RISKS["function"].replace("@@", "3"))
    table = fn.noise_sweep(script.make(1), script.W, batch_sizes=4, schemes="with-replacement")
    explicit = 3 * (script.X @ script.W - script.Y)[:, None] * script.X
    assert table["exact"] == pytest.approx([explicit.var(0).sum() / 4])


SAMPLER = """
class Strided({base}):
    def __init__(self, stride, seed):
        super().__init__(1000, 2, rng=seed)
        self.stride = stride
    def batch(self, t): return self.generator(t).integers(100) + np.array([0, self.stride * {method}])
S = Strided({attribute}, {seed})
"""


@pytest.mark.parametrize("base", ["fn.Sampler", "fn.WithReplacement"])
@pytest.mark.parametrize("part", ["method", "attribute", "seed"])
@pytest.mark.parametrize("use", ["grid = [None, S]\ndraw = lambda a: a", "grid = [0, 1]\ndraw = lambda a: S"])
def test_a_users_sampler(lab, capsys, base, part, use):
    def sweep(script, path):
        return fn.sweep(script.f, {"a": script.grid}, path=path)["x"].tolist()

    text = SAMPLER.format(base=base, **{"method": 1, "attribute": 1, "seed": 1, part: "@@"})
    assert resumes(lab, capsys, f"{text}{use}\nf = lambda a: dict(x=int(draw(a).batch(0).sum()) if a else 1)", sweep)


@pytest.mark.parametrize(
    ("base", "arguments"),
    [(fn.LinearRisk, (np.eye(2), [0.0, 1.0], "quadratic")), (fn.GaussianRegression, (np.ones(2), 1.0, 1.0))],
)
def test_what_a_subclass_adds_counts_and_what_its_base_caches_does_not(base, arguments):
    class Tempered(base):
        pass

    risks = [Tempered(*arguments) for _ in range(3)]
    for risk, temperature in zip(risks, (1, 1, 2), strict=True):
        risk.temperature = temperature
    risks[1].value(np.ones(2)), risks[1].__getstate__()
    assert fingerprint(risks[0]) == fingerprint(risks[1]) != fingerprint(risks[2])
