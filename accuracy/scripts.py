"""How each of MLPerf's evaluation scripts picks a row's task, totals the rows and prints them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from accuracy.text.rouge import ROUGE_NAMES

AUTO = "auto"
LENGTHS = ("gen_len", "gen_num", "gen_tok_len", "tokens_per_sample")
_DIGITS = dict.fromkeys(ROUGE_NAMES, 4) | {"tokens_per_sample": 1}
_DIGITS |= dict.fromkeys(("bfcl_overall", "bfcl_normalized", "inline_accuracy"), 2)


@dataclass(frozen=True, slots=True, kw_only=True)
class Script:
    tasks: Mapping[str, str] = field(default_factory=dict)
    """Tasks by a substring of the subset's lower-cased name. The first match wins."""
    reads_metric_column: bool = False
    """Whether a row's `metric` takes the place of its subset."""
    printed: tuple[str, ...] | None = None
    """The metrics in accuracy.txt, in order. None is all that were measured."""
    digits: Mapping[str, int] = field(default_factory=_DIGITS.copy)
    """The number of decimal places, for each metric that is rounded."""
    unbounded: tuple[str, ...] = ()
    """Metrics whose ceiling MLPerf's checker never applies, since accuracy.txt leaves them out."""
    quoted: tuple[str, ...] = ()
    zero_if_absent: tuple[str, ...] = ()
    is_bare: bool = False
    """Whether accuracy.txt ends in bare `'name': value` lines, rather than a dictionary."""
    own_format: Callable[[Mapping[str, float]], str] | None = None
    """Formats accuracy.txt from the metrics, where it has neither of those forms."""
    log_holds: Literal["ids", "characters", "utf-8"] = "ids"
    """What a reply is in the accuracy log. `characters` are Whisper's symbols, as int64."""
    repeats: Mapping[str, int] = field(default_factory=dict)
    """How many times a subset holds each of its questions, which divides its weight."""
    duplicates: Literal["ignored", "counted", "scored"] = "ignored"
    """How a sample's later entries in the log are treated. `counted` affects only `gen_num`."""
    gen_len_task: str | None = None
    """The only task whose replies count towards `gen_len`."""
    keeps_special_tokens: bool = False
    reads_reasoning: bool = False
    """Whether the reasoning that a server sets apart is put back before the reply."""
    skips_thinking: bool = False
    """Whether only what follows the thinking is scored. No official script does that."""

    def prints(self, metric: str) -> bool:
        return self.printed is None or metric in self.printed


def _format_wer(metrics: Mapping[str, float]) -> str:
    return f"Word Error Rate: {metrics['wer']}%, accuracy={metrics['word_accuracy']}%\n"


def _format_f1(metrics: Mapping[str, float]) -> str:
    return f"Results\n\n{json.dumps({'f1': metrics['category_f1'] / 100})}\n\n"


OFFICIAL: Mapping[str, Script] = {
    "deepseek-r1": Script(
        tasks={
            "gpqa": "choice",
            "mmlu_pro": "mmlu_pro",
            "math500": "math500",
            "aime": "aime",
            "livecodebench": "livecodebench",
        },
        printed=("exact_match", "tokens_per_sample", "num-samples"),
        digits={},
        reads_reasoning=True,
    ),
    "gpt-oss-120b": Script(
        tasks={
            "gpqa": "choice_gptoss",
            "mmlu_pro": "mmlu_pro_gptoss",
            "math500": "math500",
            "aime": "aime",
            "livecodebench": "livecodebench_gptoss",
            "mmlu": "mmlu_pro_gptoss",
        },
        printed=("exact_match",),
        digits={"exact_match": 3, "tokens_per_sample": 1},
        unbounded=("tokens_per_sample",),
        is_bare=True,
        repeats={"aime25": 8, "gpqa_diamond": 5, "livecodebench_v6": 3},
        duplicates="scored",
        keeps_special_tokens=True,
    ),
    "llama2-70b": Script(tasks={"": "rouge"}, printed=(*ROUGE_NAMES, *LENGTHS)),
    "llama3.1-8b": Script(
        tasks={"": "rouge"}, printed=(*ROUGE_NAMES, "gen_len", "gen_num"), quoted=ROUGE_NAMES
    ),
    "llama3.1-405b": Script(
        tasks={task: task for task in ("rouge", "niah_em", "qa_em")},
        reads_metric_column=True,
        printed=("rougeL", "exact_match", *LENGTHS),
        digits={"tokens_per_sample": 1},
    ),
    "mixtral-8x7b": Script(
        tasks={"openorca": "rouge", "gsm8k": "gsm8k", "mbxp": "mbxp"},
        printed=(*ROUGE_NAMES, "gsm8k", "mbxp", *LENGTHS),
        zero_if_absent=("mbxp",),
        duplicates="counted",
        gen_len_task="rouge",
    ),
    "qwen3-vl": Script(
        tasks={"": "category_f1"},
        printed=("category_f1",),
        own_format=_format_f1,
        log_holds="utf-8",
        duplicates="scored",
    ),
    "whisper": Script(
        tasks={"": "wer_mlperf"},
        printed=("wer", "word_accuracy"),
        own_format=_format_wer,
        log_holds="characters",
        duplicates="scored",
    ),
}


def script_of(scorer: str) -> Script:
    """Look up `scorer`: an official script, one task for all rows, or `auto` for each row's."""
    return OFFICIAL.get(scorer) or Script(
        tasks={} if scorer == AUTO else {"": scorer}, skips_thinking=True
    )
