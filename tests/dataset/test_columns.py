"""A column that could change the request or the score is used, or is named in a warning."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dataset import (
    DatasetError,
    LengthBudget,
    build_samples,
    load_tokenizer,
    read_rows,
    read_samples,
    resolve_dataset,
    write_samples,
)
from tests.harness.conftest import write_tokenizer

SHARED = Path(__file__).parents[3] / "shared" / "data"
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
REPLY = {"role": "assistant", "content": "So."}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def read(tmp_path, warnings):
    """Read records as JSONL, or one text as CSV."""

    def read(*records, **options):
        is_csv = isinstance(records[0], str)
        path = tmp_path / ("a.csv" if is_csv else "a.jsonl")
        path.write_text(records[0] if is_csv else "\n".join(map(json.dumps, records)))
        warnings.clear()
        return read_rows(path, warn=warnings.append, **options)

    return read


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "prompt": "Why?"},
        {"system_prompt": "Be brief.", "messages": [USER]},
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "Why?"}]},
        {"conversation": [{"system": "Be brief.", "input": "Why?", "output": "So."}]},
        {"params": {"system": [{"type": "text", "text": "Be brief."}], "messages": [USER]}},
        {"payload": {"messages": [SYSTEM, USER]}},
        {"turns": [{"messages": [SYSTEM, USER]}]},
        {"question": [[SYSTEM, USER]]},
        {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [{"role": "user", "parts": [{"text": "Why?"}]}],
        },
    ],
)
def test_a_system_message_is_sent(read, warnings, record):
    assert (read(record)[0].prompt, warnings) == ([SYSTEM, USER], [])


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"input": [USER], "ideal": "So."}, [USER]),
        ({"prompt": [USER], "completion": [REPLY]}, [USER]),
        ({"conversations": [{"content": "Why?"}, {"content": "So."}]}, [USER]),
        ({"conversations": ["Why?", "So."]}, [USER]),
        ({"conversation": [{"human": "Why?", "assistant": "So."}]}, [USER]),
        ({"query": "Why?", "response": "So.", "history": [["Why?", "So."]]}, [USER, REPLY, USER]),
        (
            {"prompt": "Why?", "reference": "So.", "chat_history": [USER, REPLY]},
            [USER, REPLY, USER],
        ),
        ({"turns": [{"text": "Why?"}], "answer": "So."}, "Why?"),
        ({"user_input": "Why?", "reference": "So."}, "Why?"),
        ({"input": "Why?", "context": "Rain.", "answers": ["So."]}, "Rain.\n\nWhy?"),
    ],
)
def test_other_tools_layouts_as_jsonl_and_as_csv(read, warnings, record, prompt):
    for content in (record, pd.DataFrame([record]).to_csv(index=False)):
        [row] = read(content)
        assert (row.prompt, row.reference, warnings) == (prompt, "So.", [])


@pytest.mark.parametrize(
    ("record", "named"),
    [
        *(
            ({"prompt": "Why?", name: value}, f"`{name}`")
            for name, value in {
                "context": "Rain.",
                "input": "Rain.",
                "tools": "search",
                "video": "a.mp4",
                "response_format": {"type": "json_object"},
                "temperature": 0,
                "max_tokens": "many",
                "history": "Earlier.",
                "answer": {"value": 1},
                "hash_ids": [1],
            }.items()
        ),
        ({"prompt": "Why?", "choice1": "x", "choice2": "y", "answer": "B"}, "`choice1`, `choice2`"),
        ({"question": "Why?", "choice1": "x", "choice3": "z"}, "`choice1`, `choice3`"),
        ({"messages": [USER], "choices": ["x", "y"]}, "`choices`"),
        ({"messages": [SYSTEM, USER], "system": "Be kind."}, "`system`"),
        ({"input_ids": [5], "system": "Be kind."}, "`system`"),
        ({"text": "Why?", "extra": {"top_p": 0.5}}, "`extra.top_p`"),
        ({"body": {"messages": [USER], "stop": ["."]}}, "`stop`"),
        ({"turns": ["Why?", "How?"]}, "Each turn after the first"),
        ({"turns": [{"text": "Why?"}, {"text": "How?"}]}, "Each turn after the first"),
        ({"conversations": [USER, REPLY, USER]}, "Each turn after the first"),
        ({"timestamp": 0, "input_length": 9}, "`timestamp`"),
    ],
)
def test_what_is_not_used_is_named_once(read, warnings, record, named):
    read({"prompt": "Plain"}, record, record)
    [warning] = warnings
    assert (warning.code, named in warning) == ("unused_column", True)


def test_one_warning_names_them_all_and_every_column_is_described(read, warnings):
    described = []
    record = {"Question": "q", "Answer": "a", "level": 2, "top_p": 1, "video": "a.mp4", "stop": ""}
    read(record, describe=described.append)
    assert described == [
        "Columns: prompt from `Question`; reference from `Answer`; "
        "not used: `level`, `top_p`, `video`"
    ]
    [warning] = warnings
    assert "`top_p` (first on line 1): set it for all rows with --temperature, --top-p" in warning
    assert "`video`" in warning
    assert "level" not in warning


@pytest.mark.parametrize(
    ("header", "answer"),
    [
        ("choice1,choice2,choice3,choice4", "B"),
        ("choice1,choice2,choice3,choice4", "2"),
        ("option_0,option_1,option_2,option_3", "1"),
        ("Option 1,Option 2,Option 3,Option 4", "x"),
        ("answer_a,answer_b,answer_c,answer_d", "B"),
    ],
)
def test_options_in_columns_of_their_own(read, warnings, header, answer):
    [row] = read(f"question,{header},answer\nq,w,x,y,z,{answer}")
    assert row.prompt.startswith("q\n\nA) w\nB) x\nC) y\nD) z\n")
    assert (row.task, row.reference, warnings) == ("choice", "B", [])


@pytest.mark.parametrize(("answer", "complaint"), [(2, "text or its number"), (0, "none of")])
def test_an_options_number_is_not_guessed(read, answer, complaint):
    with pytest.raises(DatasetError, match=complaint):
        read({"question": "q", "choice1": "2", "choice2": "3", "answer": answer})


@pytest.mark.parametrize(
    "name", ["output_tokens", "output_length", "output_len", "max_tokens", "output_tokens_count"]
)
def test_a_rows_own_output_length(read, warnings, name):
    records = [{"prompt": "a"}, {"messages": [USER]}, {"input_length": 9}]
    rows = read(*({**record, name: 12} for record in records), {"turns": [{"text": "a", name: 12}]})
    assert ([row.max_new_tokens for row in rows], warnings) == ([12] * 4, [])
    assert not rows[0].ignore_eos


@pytest.mark.parametrize("header", ["ContextTokens,GeneratedTokens", "prompt_len,output_len"])
def test_a_trace_as_a_table(read, header):
    [row] = read(f"{header}\n374,44")
    assert (row.prompt.tokens, row.max_new_tokens, row.ignore_eos) == (374, 44, True)


def trace(*rows):
    return [{"input_length": tokens, "hash_ids": list(range(ids))} for tokens, ids in rows]


@pytest.mark.parametrize(
    ("rows", "size"),
    [
        ([(320, 10)], 32),
        ([(5, 1), (33, 3)], 16),
        ([(100, 1), (700, 2)], 512),
        ([(150, 2), (6450, 100)], 64),
        ([(1000, 10), (901, 10)], 100),
    ],
)
def test_a_traces_block_size_follows_from_its_ids(read, warnings, rows, size):
    assert ({row.prompt.block_tokens for row in read(*trace(*rows))}, warnings) == ({size}, [])


def test_a_block_size_that_does_not_follow_can_be_stated(read, warnings):
    records = trace((320, 10), (3200, 2))
    read(*records)
    assert [(each.code, "`block_size`" in each) for each in warnings] == [("block_size", True)]
    rows = read(*({**record, "block_size": 32} for record in records))
    assert ({row.prompt.block_tokens for row in rows}, warnings) == ({32}, [])


def test_small_blocks_are_shared_as_far_as_their_ids(read, tmp_path):
    write_tokenizer(tmp_path / "model")
    file = tmp_path / "model" / "tokenizer.json"
    letters = str.maketrans("0123456789", "abcdefghij")
    saved = json.loads(file.read_text())
    saved["model"]["vocab"] = {w.translate(letters): i for w, i in saved["model"]["vocab"].items()}
    file.write_text(json.dumps(saved))
    rows = read(*({"input_length": 320, "hash_ids": [0, 1, *range(n, n + 8)]} for n in (2, 10)))
    prepared = build_samples(rows, load_tokenizer(str(file.parent)), LengthBudget(320, 2))
    one, other = (sample.input_ids for sample in prepared.samples)
    assert one[:64] == other[:64]
    assert one[64:68] != other[64:68]


ROME = ["Rome", "Roma"]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("answers", ROME),
        ("answers", "['Rome','Roma']"),
        ("answers", np.array(ROME)),
        ("references", json.dumps(ROME)),
        ("answers", {"text": ROME, "answer_start": [1, 2]}),
        ("answer", {"text": np.array(ROME, object), "answer_start": np.array([1, 2], "int32")}),
    ],
)
def test_a_list_of_references_in_a_cell(read, warnings, column, cell):
    [row] = read(pd.DataFrame([{"question": "Where?", column: cell}]).to_csv())
    assert (row.reference, row.extra, warnings) == ("Rome", {"references": ROME}, [])


def test_a_list_of_key_phrases(read):
    record = {"prompt": "Where?", "key_phrase": ROME}
    for content in (record, pd.DataFrame([record]).to_csv()):
        [row] = read(content)
        assert (row.key_phrase, row.extra) == ("Rome", {"key_phrases": ROME})


def test_numpys_lists(read):
    def cell(column, values, **others):
        return read(pd.DataFrame([{column: np.array(values), **others}]).to_csv())[0]

    assert cell("input_ids", range(100)).prompt == tuple(range(100))
    assert cell("messages", [SYSTEM, USER]).prompt == [SYSTEM, USER]
    options = ["it's", 'a "b"', "c\nd, e", "\\frac"]
    assert cell("choices", options, question="q").extra == {"choices": options}
    with pytest.raises(DatasetError, match="must be a list of whole numbers"):
        cell("input_ids", range(2000))  # NumPy writes only its ends.


def test_stored_samples_keep_text_that_looks_like_a_list(read, tmp_path):
    stored = {"messages": [USER], "reference": str(ROME), "key_phrase": str(ROME)}
    samples = build_samples(read(stored), None, LengthBudget(8, 2)).samples
    write_samples(samples, tmp_path / "samples.jsonl")
    [sample] = read_samples(tmp_path / "samples.jsonl")
    assert (sample.reference, sample.key_phrase, sample.extra) == (str(ROME), str(ROME), {})


CHOSEN = 'Why?\n\nA) x\nB) y\nC) z\n\nEnd your reply with "Answer: X"'


@pytest.mark.parametrize(
    ("content", "advice", "followed", "flags", "prompt", "reference"),
    [
        (
            "Why?,So\nHow?,Thus",
            "such as `prompt,reference`",
            ("", "prompt,reference\n"),
            {},
            "Why?",
            "So",
        ),
        (
            "Frage,answer\nWhy?,So",
            "with --prompt-column",
            ("", ""),
            {"prompt_column": "Frage"},
            "Why?",
            "So",
        ),
        (
            "Frage,A,B,C,answer\nWhy?,x,y,z,B",
            "column to `question`",
            ("Frage", "question"),
            {},
            CHOSEN,
            "B",
        ),
        (
            "question,text,A,B,C,answer\nWhy?,t,x,y,z,B",
            "rename or remove",
            ("text", "t"),
            {},
            CHOSEN,
            "B",
        ),
        (
            "prompt,A,B,C,answer\nWhy?,x,y,z,B",
            "column `question`",
            ("prompt", "question"),
            {},
            CHOSEN,
            "B",
        ),
        (
            "prompt,context\nWhy?,Rain.",
            "column `question`",
            ("prompt", "question"),
            {},
            "Rain.\n\nWhy?",
            None,
        ),
        (
            "prompt,answer\nWhy?,['So']",
            "column `references`",
            ("answer", "references"),
            {},
            "Why?",
            "So",
        ),
        (
            "prompt,answer\nWhy, then?,So",
            "in double quotes",
            ("Why, then?", '"Why, then?"'),
            {},
            "Why, then?",
            "So",
        ),
    ],
)
def test_following_the_advice(read, warnings, content, advice, followed, flags, prompt, reference):
    try:
        read(content)
    except DatasetError as error:
        warnings.append(str(error))
    [message] = warnings
    assert advice in message
    row = read(content.replace(*followed, 1), **flags)[0]
    assert (row.prompt.startswith(prompt), row.reference, warnings) == (True, reference, [])


def test_later_turns_are_sent_from_messages(read, warnings):
    turns = [{"from": turn["role"], "value": turn["content"]} for turn in (USER, REPLY, USER)]
    read({"conversations": turns})
    assert "put the whole conversation in `messages`" in warnings[0]
    assert (read({"messages": turns})[0].prompt, warnings) == ([USER, REPLY, USER], [])


@pytest.mark.parametrize(
    "name",
    [
        "smollm2-135m",
        "mlperf_deepseek_r1/ds_samples.parquet",
        "gsm8k/test.jsonl",
        "math500/test.jsonl",
        "mmlu_pro/test_sample.json",
        "humaneval/HumanEval.jsonl.gz",
        "scitldr/test.jsonl",
    ],
)
def test_sets_that_are_read_whole_get_no_warning(warnings, name):
    if "/" in name and not SHARED.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    assert read_rows(SHARED / name if "/" in name else resolve_dataset(name), warn=warnings.append)
    assert warnings == []
