import os
import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dataset import DatasetError, read_records, read_rows

PICKLES = Path(__file__).parent / "pickles"
TABLE = runpy.run_path(str(PICKLES / "write.py"))["table"]()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.pkl"


def check_table(path):
    rows = read_rows(path)
    assert [(row.prompt, row.reference, row.subset, row.line) for row in rows] == [
        ((1, 2), "007", "OpenOrca", 1),
        ((3,), None, None, 2),
        ((4, 5), "NA", "MBXP", 3),
    ]
    assert rows[2].extra == {"id": "python_add", "metric": "qa_em"}
    records = [record for _, record in read_records(path)]
    assert list(records[0]) == list(TABLE.columns)
    for column in ("input", "tok_input_len", "score", "tok_output_len"):
        assert [record[column] for record in records] == list(TABLE[column])
    assert [record["level"] for record in records] == [1, None, 3]


@pytest.mark.parametrize("version", ["1.1.5", "1.3.0", "1.5.3", "2.2.3"])
def test_what_older_pandas_wrote(version):
    check_table(PICKLES / f"pandas-{version}.pkl")


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("name", ["data.pkl", "data.pkl.gz"])
def test_what_this_pandas_writes(tmp_path, name, protocol):
    TABLE.copy().to_pickle(tmp_path / name, protocol=protocol)
    check_table(tmp_path / name)


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [object, "int64", ">i4"])
def test_cells_keep_their_places_whatever_the_layout(path, order, dtype, protocol):
    cells = np.array([[1, 2, 3], [4, 5, 6]], dtype=dtype, order=order)
    pd.DataFrame(cells, columns=list("abc"), copy=False).to_pickle(path, protocol=protocol)
    assert [list(record.values()) for _, record in read_records(path)] == cells.tolist()


def test_a_slice_of_arrow_columns(path):
    ids = pd.array([[1], [2, 3], [4]], dtype=pd.ArrowDtype(pa.list_(pa.int64())))
    pd.DataFrame({"input_ids": ids, "answer": ["a", "b", "c"]}).iloc[1:].to_pickle(path)
    assert [(row.prompt, row.reference) for row in read_rows(path)] == [((2, 3), "b"), ((4,), "c")]


@pytest.mark.parametrize(
    "value", [["a", "b"], [{"text": "a"}, {"text": "b"}], {"text": ["a", "b"]}]
)
def test_lists_and_dicts(path, value):
    path.write_bytes(pickle.dumps(value))
    assert [row.prompt for row in read_rows(path)] == ["a", "b"]


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("function", [os.mkdir, eval, np.load, np.save, pd.read_pickle, getattr])
def test_a_pickle_cannot_run_code(path, function):
    made = path.parent / "made"
    pd.DataFrame({"prompt": [Calls(function, (str(made),))]}).to_pickle(path)
    with pytest.raises(DatasetError, match=rf"data\.pkl: .*{function.__name__}'.*could run code"):
        read_rows(path)
    assert not made.exists()


def test_numpy_is_never_given_bytes_as_pointers(path):
    rebuild = np.zeros(1).__reduce_ex__(5)[0]
    path.write_bytes(pickle.dumps([Calls(rebuild, (b"A" * 8, np.dtype(object), (1,), "C"))]))
    with pytest.raises(DatasetError, match="an array of type O8"):
        read_rows(path)


def test_a_list_inside_itself(path):
    endless = []
    endless.append(endless)
    path.write_bytes(pickle.dumps([{"prompt": "a", "other": endless}]))
    with pytest.raises(DatasetError, match=":1: is nested too deeply"):
        read_rows(path)


def test_a_small_pickle_of_a_vast_row(path, monkeypatch):
    monkeypatch.setattr("dataset.limits.ROW_CHARACTERS", 10**6)
    vast = ["a"]
    for _ in range(50):
        vast = [vast, vast]
    path.write_bytes(pickle.dumps([{"prompt": "a", "other": vast}]))
    with pytest.raises(DatasetError, match=":1: the row is over"):
        read_rows(path)


def test_a_pickle_cut_anywhere_is_named(path):
    whole = (PICKLES / "pandas-1.5.3.pkl").read_bytes()
    for length in range(2, len(whole), 97):
        path.write_bytes(whole[:length])
        with pytest.raises(DatasetError, match=r"data\.pkl: the pickle is damaged or cut short"):
            read_rows(path)


def test_what_is_not_a_table(path):
    path.write_bytes(pickle.dumps(7))
    with pytest.raises(DatasetError, match="is not a DataFrame"):
        read_rows(path)
