"""Pickle one small, model-written table with the pandas that runs this: `python write.py`."""

from pathlib import Path

import numpy as np
import pandas as pd


def table():
    frame = pd.DataFrame(
        {
            "id": ["niv.1", "cot.2", "python_add"],
            "input": ["Café?", "Why?", "Add."],
            "tok_input": [[1, 2], np.array([3], dtype="int32"), [np.int64(4), np.int64(5)]],
            "tok_input_len": [2, 1, 2],
            "gt_output": ["007", None, "NA"],
            "score": [1.5, 0.0, 2.0],
            "tok_output_len": [7, 8, 9],
        },
        index=[5, 3, 9],
    )
    frame["dataset"] = pd.Categorical(["OpenOrca", None, "MBXP"])
    frame["metric"] = pd.array(["rouge", None, "qa_em"], dtype="string")
    frame["level"] = pd.array([1, None, 3], dtype="Int64")
    frame["made"] = pd.to_datetime(["2024-01-01"] * 3, utc=True)
    return frame


if __name__ == "__main__":
    table().to_pickle(Path(__file__).parent / f"pandas-{pd.__version__}.pkl")
