"""A resume never mixes stale points with new ones, and never refuses an unchanged experiment."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastnoise as fn
from fastnoise.solvers import newton
from fastnoise.sweeps.fingerprints import fingerprint

from ..support import reference
from ..support.commands import complaint, run
from ..support.processes import run_python
from .lab import GRID, HEAD, reading

X, Y, W = reference.problem("logistic", 60, 4)


@pytest.mark.parametrize(
    ("source", "expression"),
    [
        ("", "@@"),
        ("cfg = {'lr': @@, 'act': np.tanh}", "cfg['act'](cfg['lr'])"),
        ("cfg = {'lr': 1, 'act': [np.tanh, np.sin, np.cos][@@]}", "cfg['act'](cfg['lr'])"),
        ("cfg = {'lr': @@, 'log': []}", "cfg['log'].append(a) or cfg.update(last=a) or cfg['lr']"),
        ("cfg = {'lr': @@}", "cfg.update(dict.fromkeys(range(999))) or cfg['lr']"),
        ("cfg = {'b': 1} if @@ == 1 else {'b': 1, 'c': 2}", "sum(cfg.values())"),
        ("cfg = {8: @@}", "cfg.update({a: a}) or cfg[8]"),
        ("import types\ncfg = types.MappingProxyType({'lr': @@})", "cfg['lr']"),
        ("import argparse\nargs = argparse.Namespace(lr=@@)", "sum(vars(args).values())"),
        ("import collections\nclass C:\n def g(s): return @@\nD = collections.deque([C()])", "D[0].g()"),
        ("np.save('d.npy', @@)\ng = functools.partial(lambda source: np.load(source), source='d.npy')", "g()"),
        ("import argparse\nclass A(argparse.Namespace):\n decay = @@\nargs = A()", "args.decay"),
        ("S = set(range(@@))", "len(S)"),
        ("L = [*range(99), @@]", "L[-1]"),
        ("@functools.lru_cache\ndef g(): return @@", "g()"),
        ("import numba\nK = @@\n@numba.njit\ndef g(): return K", "g.py_func()"),
        ("@np.vectorize\ndef g(t): return @@", "g(0)"),
        ("def h(t): return t * @@\ng = functools.partial(h, 2)", "g()"),
        ("def times(k): return lambda h: lambda: k * h()\n@times(@@)\ndef g(): return 1", "g()"),
        ("def twice(h): return functools.wraps(h)(lambda: 2 * h())\n@twice\ndef g(): return @@", "g()"),
        ("G = [lambda: 1, lambda: @@]", "G[1]()"),
        ("G = [lambda: 1] * 99 + [lambda: K]\nK = @@", "G[-1]()"),
        ("class C:\n def __init__(s): s.lr, s.lock, s.me = @@, threading.Lock(), s\nc = C()", "c.lr"),
        ("class C:\n __slots__ = ['lr']\nc = C()\nc.lr = @@", "c.lr"),
        ("class C:\n @property\n def lr(s): return s._g()\n @staticmethod\n def _g(): return @@\nc = C()", "c.lr"),
        ("class C:\n def g(s): return @@\ng = C().g", "g()"),
        ("import enum\nclass E(enum.Enum):\n A = @@", "E.A.value"),
        ("import pandas\nT = pandas.DataFrame({'u': [1, @@], 'v': ['a', 'b']})", "T.u.sum()"),
        ("from scipy import stats\nD = stats.norm(@@)", "D.mean()"),
        ("np.save('data.npy', [1, @@])", "np.load('data.npy')[1]"),
        ("cfg = {'file': 'data.npy'}\nnp.save('data.npy', [1, @@])", "np.load(cfg['file'])[1]"),
        ("np.save('1', 1), np.save('2', @@), np.save('3', 1)", "np.load(f'{a}.npy')"),
        ("np.save('2', [@@]), np.save('3', [1])", "np.load(f'{a}.npy', mmap_mode='r+')[0]"),
        ("import pathlib\nP = pathlib.Path.cwd()\n(P / 'n2').write_text('@@')", "a > 2 or (P / f'n{a}').read_text()"),
        ("np.save('2', @@)\ng = functools.cache(lambda k: np.load(f'{k}.npy'))", "g(2)"),
        ("import multiprocessing.dummy as d\nnp.save('2', @@)", "a > 2 or d.Pool(1).apply(np.load, [f'{a}.npy'])"),
        ("import glob\nnp.save('part@@', 1)", "sum(map(np.load, glob.glob('part*')))"),
        ("import pathlib\nnp.save('part@@', 1)", "sum(map(np.load, pathlib.Path().rglob('part*')))"),
        ("os.makedirs('d', exist_ok=True), np.save('d/@@', 1)", "sum(np.load(f'd/{n}') for n in os.listdir('d'))"),
        ("import runpy\nwith open('c2.py', 'w') as c: c.write('K = @@')", "a > 2 or runpy.run_path(f'c{a}.py')['K']"),
        (
            "import sqlite3\nif @@ == 2 or not os.path.exists('d.db'):\n"
            " sqlite3.connect('d.db').execute('pragma user_version = @@')",
            "sqlite3.connect('d.db').execute('pragma user_version').fetchone()[0]",
        ),
        ("os.environ['SCALE'] = '@@'", "os.environ['SCALE']"),
        ("os.environ.pop('SCALE', 0), @@ == 2 and os.environ.update(SCALE='2')", "os.getenv('SCALE', 1)"),
        ("R = np.random.default_rng(@@)", "R.bit_generator.seed_seq.entropy"),
        ("S = fn.WithReplacement(10**6, 1, rng=@@)", "S.batch(0)[0]"),
    ],
)
def test_a_change_that_the_quickest_point_hides_is_refused(lab, source, expression):
    text = source + reading(expression)
    first = lab.sweep(lab.load(text.replace("@@", "1")))
    assert lab.sweep(lab.load(text.replace("@@", "1"))) == first
    lab.make_first_quickest()
    lab.refuses(lab.load(text.replace("@@", "2")))


@pytest.mark.parametrize(
    "text",
    [
        "import helpers" + reading("helpers.g()"),
        "from helpers import g" + reading("g()"),
        "import helpers" + reading("getattr(helpers, 'K')"),
        "def h():\n from helpers import g\n return g()" + reading("h()"),
        "import helpers as loaded\ndef h():\n import helpers\n return helpers.K" + reading("h()"),
        "import importlib" + reading("importlib.import_module(''.join(['help', 'ers'])).K"),
    ],
)
def test_a_change_in_an_imported_module_is_refused(lab, text):
    helpers = "K = {}\ndef g(): return K"
    first = lab.sweep(lab.load(text, helpers.format(1)))
    assert lab.sweep(lab.load(text, "# A comment\n" + helpers.format(1))) == first
    lab.make_first_quickest()
    lab.refuses(lab.load(text, helpers.format(2)), "helpers")


@pytest.mark.parametrize(
    "text",
    [
        "class A:\n k = 1\nclass B:\n k = @@\ngrid = {'a': [A, B]}\ndef f(a): return dict(x=a.k)",
        "np.save('p', 1), np.save('q', @@)\ngrid = {'a': [('p.npy',), ('q.npy',)]}\nf = lambda a: dict(x=np.load(*a))",
        "np.save('p', 1), np.save('q', @@)\nF = dict(u='p.npy', v='q.npy')\ngrid = {'a': ['u', 'v']}\n"
        "f = lambda a: dict(x=np.load(F[a]))",
        "K = @@\ngrid = {'a': [lambda: 1, lambda: K]}\ndef f(a): return dict(x=a())",
        "np.save('p', 1), np.save('q', @@)\ngrid = {'a': ['p.npy', 'q.npy']}\ndef f(a): return dict(x=np.load(a))",
    ],
)
def test_a_change_behind_a_grid_value_is_refused(lab, capsys, text):
    for _ in range(2):
        lab.sweep(lab.load(text.replace("@@", "1")))
    assert "reused 2 of 2" in capsys.readouterr().err
    lab.make_first_quickest()
    lab.refuses(lab.load(text.replace("@@", "2")))


# No digest sees what a library holds.
HIDDEN = "def f(a): return dict(x=(a if isinstance(a, int) else 1) * float(os.scale))"


@pytest.mark.parametrize(("first", "second"), [([0, 1], [0, 1, 2]), ([1], [2])])
def test_the_rerun_sees_what_no_digest_does(lab, monkeypatch, first, second):
    monkeypatch.setattr(os, "scale", "1", raising=False)
    lab.sweep(script := lab.load(HIDDEN), {"a": first})
    lab.make_first_quickest()
    monkeypatch.setattr(os, "scale", "1.001", raising=False)
    lab.refuses(script, r"\{'a': 1\} gives 1.001 and not 1.0", grid={"a": second})


def test_points_that_could_not_be_compared_are_when_they_meet(lab, monkeypatch):
    script = lab.load(HIDDEN)
    for scale, value in (("1", int), ("2", float)):
        monkeypatch.setattr(os, "scale", scale, raising=False)
        lab.sweep(script, {"a": [value]})
    for scale in "12":
        monkeypatch.setattr(os, "scale", scale, raising=False)
        lab.refuses(script, grid={"a": [int, float]})


@pytest.mark.parametrize("grid", [GRID, {"a": [1, 2, 3, 4]}])
def test_function_changed_is_needed_once_and_later_changes_are_seen(lab, monkeypatch, grid):
    monkeypatch.setattr(os, "scale", "1", raising=False)
    lab.sweep(script := lab.load(HIDDEN))
    monkeypatch.setattr(os, "scale", "2", raising=False)
    for changed in (True, False):
        assert lab.sweep(script, grid, function_changed=changed)["x"].tolist()[:3] == [1, 2, 3]
    monkeypatch.setattr(os, "scale", "3", raising=False)
    lab.refuses(script, grid=grid)


def test_the_quickest_point_is_rerun_on_the_executor_and_the_resume_says_so(lab, capsys):
    script = lab.load("log = []\ndef f(a):\n log.append((a, threading.get_ident()))\n return dict(x=a)")
    lab.sweep(script)
    assert capsys.readouterr() == ("", "")
    lab.rewrite(
        line | {"seconds": 1 + abs(line["point"]["a"] - 2)} if "point" in line else line for line in lab.lines()
    )
    script.log.clear()
    with ThreadPoolExecutor(1) as pool:
        lab.sweep(script, {"a": [1, 2, 3, 4]}, executor=pool)
    assert [a for a, _ in script.log] == [2, 4] and threading.get_ident() not in dict(script.log).values()
    assert capsys.readouterr() == ("", f"fastnoise: reused 3 of 4 points from {str(lab.path)!r}\n")


@pytest.mark.parametrize(
    ("source", "statement"),
    [
        ("n = 0", "global n; n += 1"),
        ("log = []", "log.append(dict(a=a, t=time.time()))"),
        ("import argparse\nargs = argparse.Namespace(lr=1, job=time.time())", "args.lr"),
        ("", "with open('last.txt', 'w') as file: file.write(str(a))"),
        ("", "a > 0 and np.save('best.npy', time.time())"),
        ("times = {}", "times[a] = time.time()"),
        ("cfg = {'lr': 1, 'calls': 0}", "cfg['calls'] += 1"),
        ("class C:\n n = 0\n def hit(s): s.n += 1\nc = C()", "c.hit()"),
        ("data = None\ndef get():\n global data\n data = data or [1, 2]", "get()"),
        ("log = logging.getLogger('lab')\nlog.addHandler(logging.NullHandler())", "log.info('hello')"),
        ("R = np.random.default_rng()", "R.random()"),
        ("R = np.random.RandomState()\nfrom random import random", "R, random"),
        ("S = fn.Reshuffling(9, 2)", "S.draw()"),
        ("from scipy import stats\nD = stats.norm()\nnp.random.seed()", "D.mean()"),
        ("from concurrent.futures import ThreadPoolExecutor\nP = ThreadPoolExecutor()", "P"),
        ("from os import environ\nenviron['SCALE'] = str(time.time())", "environ"),
        ("", "os.environ['SCALE'] = str(time.time())"),
        ("", "np.save(f'{a % 2}', time.time()), np.load(f'{a % 2}.npy')"),
        ("", "np.save('new', time.time()), os.replace('new.npy', f'{0}.npy'), np.load(f'{0}.npy')"),
        ("", "os.path.exists(f'{a}.npy') or np.save(f'{a}', time.time()); np.load(f'{a}.npy')"),
        ("import glob", "np.save(f'out{a}', a), [np.load(name) for name in glob.glob('out*')]"),
        ("import tempfile", "with tempfile.TemporaryDirectory() as d: np.save(d + '/w', a), np.load(d + '/w.npy')"),
        (
            "import sqlite3",
            "sqlite3.connect('log.db').execute(f'create table t{time.time_ns()}(x)').connection.close()",
        ),
        ("import traceback\nopen('script.py', 'a').write(f'\\nT = {time.time()}')", "traceback.format_stack()"),
        ("", "open('sweep' + os.extsep + 'jsonl').close(), os.listdir()"),
        ("cfg, calls = {'lr': 1}, []", "calls.append(cfg)"),
        ("n = random.random()", "np.linalg.norm, fn.Poisson(9, 1).n"),
        ("", "with open('calls.log', 'a') as file: file.write('call')"),
        ("cfg = {'out': 'out.txt'}\nwith open('out.txt', 'a') as file: file.write('more')", "cfg"),
    ],
)
def test_state_and_machinery_are_no_change(lab, capsys, source, statement):
    text = f"{source}\ndef f(a):\n {statement}\n return dict(x=a)"
    for count in range(2, 7):
        # Every other run is in the process of the one before it.
        if count % 2 == 0:
            script = lab.load(text)
        assert lab.sweep(script, {"a": range(count)})["x"].tolist() == list(range(count))
    assert "all points" not in capsys.readouterr().err


def test_state_that_only_workers_wrote_is_no_change(lab):
    script = lab.load("log = []\ndef f(a):\n log.append(a)\n return dict(x=a)")
    for _ in range(2):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            assert lab.sweep(script, executor=pool) == fn.sweep(script.f, GRID)


def test_a_changed_object_is_cleared_only_if_every_result_repeats(lab, capsys):
    text = "class Clock:\n def __init__(s): s.start = time.time_ns()\nc = Clock()\ndef f(a): return dict(x=c and a)"
    assert lab.sweep(lab.load(text)) == lab.sweep(lab.load(text))
    assert "variable c.start may have changed, so all points" in capsys.readouterr().err
    lab.refuses(lab.load(text), "c.start", varying="x")


def test_points_outside_the_grid_stay_in_doubt_after_a_change(lab):
    text = "K = @@\ndef f(a): return dict(x=a if a == 1 else K)"
    lab.sweep(lab.load(text.replace("@@", "1")))
    script = lab.load(text.replace("@@", "2"))
    assert lab.sweep(script, {"a": [1, 4]})["x"].tolist() == [1, 2]
    lab.make_first_quickest()
    lab.refuses(script, "variable K")
    lab.refuses(lab.load(text.replace("@@", "1")), "variable K", grid={"a": [1, 4]})


def test_a_setting_counts_though_the_function_logs_it(lab):
    script = lab.load("calls, cfg = [], {'lr': 1}" + reading("calls.append(cfg) or cfg['lr']"))
    lab.sweep(script)
    lab.make_first_quickest()
    script.cfg["lr"] = 2
    lab.refuses(script, r"cfg\['lr'\]")


def test_a_value_that_differs_by_rounding_is_no_change(lab):
    text = "W = np.array([0.1, 3.3]) * @@" + reading("W.sum()")
    assert lab.sweep(lab.load(text.replace("@@", "1"))) == lab.sweep(lab.load(text.replace("@@", "(1 + 1e-15)")))


def test_comments_layout_and_the_version_of_python_may_change(lab):
    lab.sweep(lab.load("def g(t): return f'{t:>4}'\ndef f(a):\n b = len(g(a))\n return dict(x=a + b)"))
    lab.path.write_text(lab.path.read_text().replace(sys.implementation.cache_tag, "cpython-399"))
    edited = 'def f(a: int) -> dict:\n """Doc."""\n b: int = len(\n  g(a))  # why\n return dict(x=(a+b),)\n\n'
    assert lab.sweep(lab.load(edited + 'def g(t):\n "Doc."\n return f"{t:>4}"'))["x"].tolist() == [5, 6, 7]


def test_seeds_of_functions_are_pinned_whatever_the_version_of_python(lab):
    text = "def g(t, k=2):\n return [f'{u:>{k}}' for u in t if u is not None][-1:]\nH = lambda t: t + 1, lambda t: -t"
    script = lab.load(text)
    assert [fingerprint(value)[:8] for value in (script.g, *script.H)] == ["8c5aee21", "90ae61f0", "9fd11484"]


def test_a_file_edited_after_import_is_not_taken_for_the_running_code(lab):
    script = lab.load(reading(1))
    lab.write("script", reading(2))
    first = lab.sweep(script)
    assert lab.sweep(lab.load(reading(1))) == first
    lab.make_first_quickest()
    lab.refuses(lab.load(reading(2)), "code")


def test_a_script_without_a_file_resumes_under_another_hash_seed(lab):
    program = f"{HEAD}S = set('abcdef'){reading('len(S) + (str(a) in {*S, 0} or str(a) in {LETTERS}) + @@')}\n"
    program = program.replace("LETTERS", "'p', 'q', 'r'") + "fn.sweep(f, {'a': [1, 2]}, path='sweep.jsonl')"
    errors = []
    for seed, value in enumerate("112"):
        environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": os.path.dirname(fn.__path__[0])}
        command = [sys.executable, "-c", program.replace("@@", value)]
        errors.append(subprocess.run(command, env=environment, capture_output=True, text=True).stderr)
    assert errors[0] == "" and errors[1].startswith("fastnoise: reused 2") and "differ in the function" in errors[2]


@pytest.mark.parametrize(
    ("stored", "fresh", "is_same"),
    [
        (0.1, 0.1 + 1e-13, True),
        (0.1, 0.10001, False),
        (np.float32(0.1), np.float32(0.100001), True),
        (np.float32(0.1), np.float32(0.101), False),
        (100_000.0, 100_001.0, False),
        (10**9, 10**9 + 1, False),
        (np.nan, np.nan, True),
        (np.nan, 1.0, False),
        (np.inf, -np.inf, False),
        (1e-17, -3e-16, True),
        (np.array([1.1, 1e-17, np.nan]), np.array([1.1, -1e-16, np.nan]), True),
        (np.array([1e9, 0.1]), np.array([1e9, 0.2]), False),
        (np.zeros(2), np.zeros(3), False),
        (np.zeros(0), np.zeros(0), True),
        ([1, {"b": (0.1, 1j)}], [1, {"b": (0.1 + 1e-16, 1j)}], True),
        ({"b": "u"}, {"c": "u"}, False),
        (None, 0, False),
    ],
)
def test_a_rerun_may_differ_by_rounding(lab, monkeypatch, stored, fresh, is_same):
    # What a library holds is not digested.
    script = lab.load("def f(a): return dict(a2=2 * a, x=os.answer)")
    monkeypatch.setattr(os, "answer", stored, raising=False)
    first = lab.sweep(script)
    monkeypatch.setattr(os, "answer", fresh)
    if is_same:
        assert lab.sweep(script) == first
    else:
        lab.refuses(script, "run again")


def test_results_that_vary_by_themselves(lab, monkeypatch, capsys):
    monkeypatch.setattr(os, "clock", itertools.count(1.5), raising=False)
    monkeypatch.setattr(os, "scale", "1", raising=False)
    # The last digits of x vary too, as in a sum on several threads.
    x = "float(os.scale) + next(os.clock) * 1e-15"
    script = lab.load(f"def f(a): return dict(x={x}, more=dict(seconds=next(os.clock)))")
    first = lab.sweep(script)
    assert lab.sweep(script) == first and "varies by itself: more['seconds']" in capsys.readouterr().err
    assert lab.sweep(script, varying="more") == first and "varies" not in capsys.readouterr().err
    lab.refuses(script, r"cannot be checked.*varying=\['more', 'x'\]", varying="x")
    assert lab.sweep(script, varying=["more", "x"]) == first
    monkeypatch.setattr(os, "scale", "2", raising=False)
    lab.refuses(script, "as 'x'")


def test_equal_data_has_one_label_however_it_was_built():
    grown = pd.DataFrame({"a": [1.0, 2]})
    grown["b"] = [3.0, 4]
    assert fingerprint(grown) == fingerprint(pd.DataFrame([[1.0, 3.0], [2, 4]], columns=["a", "b"]))
    assert len({fingerprint(frame) for frame in (grown, grown + 1, grown[::-1], grown[["b", "a"]], grown.a)}) == 5
    matrix = sparse.csr_array(([1.0, 5], [1, 0], [0, 2]))
    assert fingerprint(matrix) == fingerprint(matrix.sorted_indices()) and matrix.indices.tolist() == [1, 0]


def test_a_tangle_of_objects_is_described_in_time(lab):
    script = lab.load("nodes = None" + reading("len(nodes)"))
    script.nodes = [types.SimpleNamespace() for _ in range(12)]
    for node in script.nodes:
        node.others = script.nodes[:]
    assert lab.sweep(script) == lab.sweep(script)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(lab, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    script = lab.load(reading(1))
    assert lab.sweep(script) == lab.sweep(script) == fn.sweep(script.f, GRID)
    with pytest.warns(fn.SweepWarning, match="being written by another sweep"):
        fn.sweep(lambda a: fn.sweep(dict, {"b": [1]}, path="nested"), {"a": [1]}, path="nested")

    def rival(a):
        with open("shared", "a") as file:
            file.write('{"settings": {}}\n')
        return {}

    with pytest.raises(ValueError, match="being written by another sweep"):
        fn.sweep(rival, GRID, path="shared")


@pytest.mark.parametrize("change", [("--loss", "quadratic"), ("--l2", "0.5"), ("--features", "3"), ("--minimize",)])
def test_other_sizes_do_not_let_another_command_in(lab, change):
    assert run("sweep", "--sizes", "1e2", "--checkpoint", lab.path)[::2] == (0, "")
    before = lab.path.read_bytes()
    assert "another sweep" in complaint("sweep", "--sizes", "1e3", *change, "--checkpoint", lab.path)
    assert lab.path.read_bytes() == before
    assert "reused 0 points" in run("sweep", "--sizes", "1e3", "--checkpoint", lab.path)[2]
    assert "reused 2 points" in run("sweep", "--sizes", "1e2,1e3", "--checkpoint", lab.path)[2]


def test_a_risk_may_depend_on_its_size_and_sizes_may_go(lab):
    def risk(n):
        return fn.LinearRisk(X[:n], Y[:n], "logistic", l2=1 / n)

    for make, n in ((risk, 20), (risk, 30), ({40: risk(40)}.get, 40)):
        options = {"sizes": [n], "batch_sizes": 2}
        assert fn.noise_sweep(make, W, path=lab.path, **options) == fn.noise_sweep(risk, W, **options)


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_minimiser_may_differ_by_rounding(lab, is_stored):
    risk = fn.LinearRisk(X, Y, "hinge" if is_stored else "logistic", l2=0.1)
    w, options = risk.minimize(), {"schemes": ["poisson", "importance"], "batches": 20, "rng": 0}
    fn.noise_sweep(risk, w, batch_sizes=2, path=lab.path, **options)
    if not is_stored:
        lines = lab.lines()
        del lines[0]["settings"]["values of w"]
        lab.rewrite(lines)
    with pytest.raises(ValueError, match="differ in w"):
        fn.noise_sweep(risk, w * (1 + 1e-4), batch_sizes=2, path=lab.path, **options)
    resumed = fn.noise_sweep(risk, w * (1 + 1e-12), batch_sizes=[2, 4], path=lab.path, **options)
    expected = fn.noise_sweep(risk, w, batch_sizes=[2, 4], **options)
    assert resumed["measured"] == pytest.approx(expected["measured"], rel=1e-9)


def test_files_saved_during_a_run_are_still_checked(lab, monkeypatch):
    def edit():
        (lab.folder / "script.py").write_text("# A comment\n" + (lab.folder / "script.py").read_text())
        subprocess.run(["cp", "other.npy", "data.npy"], check=True)

    text = "def f(a):\n if a == 3: os.edit()\n return dict(x=a if a == 1 else @@ * np.load('data.npy'))"
    np.save("data.npy", 1)
    np.save("other.npy", 2)
    monkeypatch.setattr(os, "edit", edit, raising=False)
    lab.sweep(lab.load(text.replace("@@", "1")))
    lab.make_first_quickest()
    lab.refuses(lab.load(text.replace("@@", "7")), "the code")
    lab.refuses(lab.load(text.replace("@@", "1")), "data.npy")


def test_closures_of_a_grid_are_told_apart_by_their_lists(lab):
    text = "def g(s): return lambda: s[0]\ngrid = {'a': [g([1]), g([@@]), g([3])]}\nf = lambda a: dict(x=a())"
    for middle in (2, 5):
        assert lab.sweep(lab.load(text.replace("@@", str(middle))))["x"].tolist() == [1, middle, 3]


def test_an_input_can_be_named_as_varying(lab):
    text = "START = time.time()\ndef f(a): return dict(x=a, seconds=time.time() - START)"
    first = lab.sweep(lab.load(text), varying="seconds")
    lab.refuses(lab.load(text), "add 'variable START' to varying", varying="seconds")
    assert lab.sweep(lab.load(text), varying=["seconds", "variable START"]) == first


def test_another_module_under_the_same_name_is_a_change(lab):
    lab.write("other_helpers", "def g(): return 2")
    text = "import @@ as h" + reading("h.g()")
    lab.sweep(lab.load(text.replace("@@", "helpers"), "def g(): return 1"))
    lab.make_first_quickest()
    lab.refuses(lab.load(text.replace("@@", "other_helpers")), "variable h")


def test_a_grid_of_a_modules_names_may_grow(lab, capsys):
    script = lab.load("import helpers\nf = lambda a: dict(x=getattr(helpers, a))", "u, v, w = 1, 2, 3")
    for names in ("uv", "uvw"):
        lab.sweep(script, {"a": list(names)})
    said = capsys.readouterr().err
    assert "reused 2 of 3" in said and "all points" not in said


def test_a_closures_seed_follows_its_values_and_not_its_past():
    def draw(step):
        return fn.sweep(lambda a, rng: {"x": rng.random()}, {"a": [step]}, rng=0)["x"][0]

    def schedule(milestones):
        return lambda: milestones

    used = schedule([1])
    before = draw(used)
    used().append(2)
    assert before == draw(schedule([1])) != draw(used) == draw(schedule([1, 2]))


BY_NAME = "def f(a): return dict(x=float(np.load(os.path.join(FOLDER, f'{a}.npy'))))\nFOLDER = ''\n"


def save_numbers(*names):
    for name in names:
        np.save(str(name), name)


@pytest.mark.parametrize("kind", ["threads", "fork", "spawn"])
def test_the_files_that_workers_read_count(lab, capsys, kind):
    script = lab.load(BY_NAME)
    pool = ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(1, multiprocessing.get_context(kind))
    with pool:
        for count in (2, 3):
            save_numbers(*range(1, count + 1))
            lab.sweep(script, {"a": range(1, count + 1)}, executor=pool)
        assert capsys.readouterr().err == f"fastnoise: reused 2 of 3 points from {str(lab.path)!r}\n"
        lab.make_first_quickest()
        np.save("3", 4)
        lab.refuses(script, "file 3.npy", executor=pool)


def test_a_file_that_only_a_failed_point_opened_counts(lab):
    text = "g = functools.cache(lambda k: np.load(f'{k}.npy'))\nf = lambda a: dict(x=a == 1 or int(g(7)) / (a - 2))"
    save_numbers(7)
    with pytest.warns(fn.SweepWarning):
        lab.sweep(lab.load(text))
    lab.make_first_quickest()
    np.save("7", 8)
    lab.refuses(lab.load(text), "file 7.npy")


def test_a_file_replaced_while_its_point_runs_stays_in_doubt(lab):
    save_numbers(1, 2, 3)
    script = lab.load(BY_NAME + "g = f\nf = lambda a: g(a) | dict(y=a < 3 or not os.system('cp 1.npy 3.npy'))")
    lab.sweep(script)
    lab.make_first_quickest()
    lab.refuses(script, "file 3.npy")


@pytest.mark.parametrize("is_moved", [True, False])
def test_files_count_from_another_folder(lab, monkeypatch, is_moved):
    save_numbers(1, 2, 3)
    script = lab.load(BY_NAME + ("" if is_moved else "FOLDER = os.getcwd()"))
    first = lab.sweep(script)
    lab.make_first_quickest()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    if is_moved:
        save_numbers(1, 2, 3)
    assert lab.sweep(script, varying="x") == first
    np.save(os.path.join(script.FOLDER, "3"), 4)
    lab.refuses(script, "file 3.npy")


def test_an_output_that_became_an_input_counts_after_function_changed(lab):
    save_numbers(1, 2, 3)
    lab.sweep(lab.load("f = lambda a: dict(x=np.save(f'{a}', a) or float(a))"))
    lab.sweep(script := lab.load(BY_NAME), {"a": [1]}, function_changed=True)
    lab.sweep(script, [{"a": 1}, {"a": "2"}, {"a": "3"}])
    lab.make_first_quickest()
    np.save("3", 4)
    lab.refuses(script, "file 3.npy", grid={"a": ["2", "3"]})


def test_only_a_sweep_with_a_file_adds_an_audit_hook(lab):
    script = """
        import sys
        added = []
        sys.addaudithook(lambda event, arguments: event == "sys.addaudithook" and added.append(event))
        import os, fastnoise as fn
        for path in (None, os.environ["SWEEP"], os.environ["SWEEP"] + "2"):
            fn.sweep(dict, {"a": [1, 2]}, path=path)
            print(len(added))
    """
    assert run_python(script, SWEEP=str(lab.path)).split() == ["0", "1", "1"]


def test_a_minimize_checkpoint_resumes_when_lapack_rounds_differently(lab, monkeypatch):
    np.save("rows.npy", np.c_[X, Y])
    command = ("sweep", "rows.npy", "--l2", "0.01", "--minimize", "--batches", "20", "--json", "--checkpoint")
    status, first, _ = run(*command, lab.path)
    # Newton's steps now come from conjugate gradients, in place of Cholesky's factor.
    monkeypatch.setattr(newton, "SMALL_SIZE", 0)
    assert status == run(*command, "other.jsonl")[0] == 0
    before = lab.path.read_bytes()
    old, new = (json.loads(text.splitlines()[0]) for text in (before, (lab.folder / "other.jsonl").read_text()))
    assert old["settings"]["values of w"] != new["settings"]["values of w"]
    status, resumed, said = run(*command, lab.path)
    assert status == 0 and f"reused {len(lab.lines()) - 1} points" in said
    assert json.loads(resumed)["noise"] == json.loads(first)["noise"] and lab.path.read_bytes() == before
