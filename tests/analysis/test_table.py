import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import fastnoise as fn

ROWS = [
    {"n": 10**10, "scheme": "001", "value": 0.1, "ok": True, "w": np.arange(2.0)},
    {"n": 3, "scheme": "nan", "ok": False, "w": np.ones(2)},
]


def test_pandas_gets_the_columns():
    frame = pd.DataFrame(fn.Table.from_rows(ROWS))
    assert list(frame) == ["n", "scheme", "value", "ok", "w"]
    assert frame["n"].dtype == np.int64 and frame["n"].tolist() == [10**10, 3]
    assert frame["scheme"].tolist() == ["001", "nan"]
    assert frame["value"].isna().tolist() == [False, True]
    assert frame["ok"].dtype == bool and frame["w"][0].tolist() == [0, 1]


@pytest.mark.parametrize("cells", [[2**64, 1], [2**53 + 1, 0.5], [2**60, None], [1, "1"], [True, 2], ["a\0"], [None]])
def test_no_value_is_changed_to_fit_a_column(cells):
    column = fn.Table({"x": cells})["x"].tolist()
    assert column == cells and list(map(type, column)) == list(map(type, cells))


def test_it_is_read_only_and_owns_its_values():
    values = np.zeros(2)
    table = fn.Table({"x": values})
    values[0] = 1
    assert table["x"][0] == 0
    with pytest.raises(TypeError, match="read-only"):
        table["y"] = [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        table["x"][0] = 1


def test_copies_are_equal_and_other_tables_are_not():
    table = fn.Table.from_rows(ROWS)
    assert pickle.loads(pickle.dumps(table)) == table == copy.deepcopy(table)
    assert table != fn.Table.from_rows(ROWS[::-1])
    assert table.where(n=3, scheme="nan")["ok"].tolist() == [False]


def test_printing():
    assert str(fn.Table({"name": ["a", "bcd"], "x": [0.5, None]})) == "name    x\na     0.5\nbcd     -"
    long = fn.Table({"x": range(100)})
    assert len(str(long).splitlines()) == 101 and "70 more rows" in repr(long)


@pytest.mark.parametrize("columns", [{"a": [1], "b": [1, 2]}, {"a": "text"}, {1: [1]}, {"a": 1}])
def test_bad_columns(columns):
    with pytest.raises((TypeError, ValueError), match="column"):
        fn.Table(columns)
