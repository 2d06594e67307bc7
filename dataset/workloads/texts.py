"""Tokenize conversations of text, and keep every turn within the length budget."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain

import numpy as np

from dataset.preparation import RowEncoder, errors_located_at, for_template
from dataset.tokenize.budget import LengthBudget, TooLong, too_long_message
from dataset.tokenize.tokenizer import Tokenizer, as_messages, template_uses, with_template_kwargs
from dataset.types import DatasetError, Message, Row, SyntheticPrompt
from dataset.workloads.options import output_lengths, overlong_finding, size_summary, span
from dataset.workloads.scripts import Script, ScriptTurn, without
from dataset.workloads.tokens import (
    Array,
    common_length,
    reply_budget,
    reply_ids,
    reused_tokens,
    text_blocks,
)
from dataset.workloads.types import LiveReply, Turn, TurnPrompt
from loadgen_harness.findings import Finding
from loadgen_harness.spec import WorkloadSpec

_Replies = tuple[tuple[int, str], ...]
"""The live replies in a turn's history, by turn."""
_RECENT_PROMPTS = 512


@dataclass(frozen=True, slots=True)
class _Encoded:
    ids: Array
    shortened: list[Message] | None = None
    """The messages, if they were truncated."""
    left_out: int = 0
    """How many exchanges truncation dropped."""
    shared: int = 0
    """How many ids of the conversation's longest prompt come before `ids`."""


def in_time_order(scripts: list[Script]) -> list[Script]:
    """Sort conversations by their start, and count times from the first. All or none are timed."""
    if any(script[0].at_s is None for script in scripts):
        return [
            [turn if turn.at_s is None else replace(turn, at_s=None) for turn in script]
            for script in scripts
        ]
    origin = min(turn.at_s for script in scripts for turn in script if turn.at_s is not None)
    return [
        [turn if turn.at_s is None else replace(turn, at_s=turn.at_s - origin) for turn in script]
        for script in sorted(scripts, key=lambda script: script[0].at_s or 0)
    ]


def _lineage(script: Script, turn: int) -> list[int]:
    """List the turns whose messages make up this one's prompt, from the first to itself."""
    turns = [turn]
    while (earlier := script[turns[-1]].follows) is not None:
        turns.append(earlier)
    return turns[::-1]


def _live_turns(script: Script, turn: int) -> list[int]:
    return [at for at in _lineage(script, turn)[:-1] if script[at].reply is None]


def _new_messages(row: Row) -> list[Message]:
    if not isinstance(row.prompt, str | list) or not row.chat_template:
        raise DatasetError(
            "token ids and untemplated text cannot be sent as messages, as the chat API, "
            "later turns and --system-prompt need; give the prompt as plain text"
        )
    return as_messages(row.prompt)


class TextConversations:
    """Turns with a known history are tokenized before the run, and the others when they are due."""

    def __init__(
        self,
        scripts: list[Script],
        spec: WorkloadSpec,
        tokenizer: "Tokenizer | None",
        budget: LengthBudget,
        with_messages: bool,
    ) -> None:
        from tqdm import tqdm

        self._spec, self._tokenizer, self._budget = spec, tokenizer, budget
        self._with_messages, self._encoder = with_messages, RowEncoder(tokenizer)
        self._outputs = output_lengths(spec)
        self._too_long: list[TooLong] = []
        self._live_prompt = lru_cache(_RECENT_PROMPTS)(self._encode_live)
        self._conversations: list[tuple[Script, list[_Encoded], Array]] = []
        self._lengths: list[int] = []
        progress = tqdm(scripts, "Tokenizing", delay=2, leave=False, disable=None)
        for number, script in enumerate(progress, start=spec.skip_samples):
            self._add([self._prepared(turn, number, at) for at, turn in enumerate(script)])
        total, too_long = sum(map(len, scripts)), self._too_long
        if too_long and (spec.overlong == "refuse" or not self._conversations):
            raise DatasetError(too_long_message(too_long, total, max(self._lengths, default=0)))
        self.findings = self._tool_findings(scripts)
        if too_long:
            count = total - len(self._lengths) if spec.overlong == "skip" else len(too_long)
            self.findings.append(overlong_finding(spec, count, total, too_long[0].place))
        self._conversations.sort(key=lambda conversation: conversation[0][0].at_s or 0)
        self.count = len(self._conversations)
        self.is_live = any(
            turn.follows is not None and script[turn.follows].reply is None
            for script, _, _ in self._conversations
            for turn in script
        )

    def _prepared(self, turn: ScriptTurn, conversation: int, at: int) -> ScriptTurn:
        """Write a prompt that is only a length, and apply --system-prompt and --output-len."""
        row, system = turn.row, self._spec.system_prompt
        with errors_located_at(row):
            if isinstance(row.prompt, SyntheticPrompt):
                writer = self._encoder.synthetic_writer
                ids, text = writer.write(row.prompt)
                row = replace(row, prompt=text or writer.text(list(ids)))
            if system and turn.follows is None:
                first, *rest = _new_messages(row)
                if first["role"] == "system":  # Many templates allow only one.
                    messages = [{**first, "content": f"{system}\n\n{first['content']}"}, *rest]
                else:
                    messages = [{"role": "system", "content": system}, first, *rest]
                row = replace(row, prompt=messages)
            if self._with_messages:
                _new_messages(row)
        if self._outputs:
            new_tokens = self._outputs.draw(self._spec.seed, "output", conversation, at)
            row = replace(row, max_new_tokens=new_tokens, ignore_eos=True)
        return replace(turn, row=row)

    def _add(self, script: Script) -> None:
        """Check a conversation. Live replies count as empty, which finds what cannot ever fit."""
        encoded, dropped = list[_Encoded](), set[int]()
        for at, turn in enumerate(script):
            if turn.follows in dropped and self._spec.overlong == "skip":
                dropped.add(at)
                continue
            budget = reply_budget(self._budget, turn.row.max_new_tokens)
            with errors_located_at(turn.row):
                found = self._encode(script, at, ())
                if found is None:
                    place = turn.row.place + (f", turn {at + 1}" if len(script) > 1 else "")
                    row = self._row(script, at, ())
                    is_refused = self._spec.overlong == "refuse" or not (encoded or self._lengths)
                    tokens = self._encoder_for(turn).count(row) if is_refused else None
                    self._too_long.append(TooLong(place, tokens, budget))
                    is_next = bool(encoded) and turn.follows == at - 1
                    found = self._truncated(script, at, (), encoded[-1].left_out if is_next else 0)
            if found is None or turn.follows in dropped:
                dropped.add(at)
            else:
                encoded.append(found)
        if encoded:
            self._lengths += [len(found.ids) for found in encoded]
            # Each turn repeats the last, so holding them whole would take quadratic memory.
            longest = max((found.ids for found in encoded), key=len)
            for at, found in enumerate(encoded):
                shared = common_length(found.ids, longest)
                encoded[at] = replace(found, ids=found.ids[shared:].copy(), shared=shared)
            self._conversations.append((without(script, dropped), encoded, longest))

    def _encoder_for(self, turn: ScriptTurn) -> RowEncoder:
        if not turn.tools or self._tokenizer is None:
            return self._encoder
        return RowEncoder(with_template_kwargs(self._tokenizer, {"tools": turn.tools}))

    def _messages(
        self, script: Script, turn: int, replies: _Replies, left_out: int = 0
    ) -> list[Message]:
        """Join a turn's history, without the `left_out` oldest exchanges after its first prompt."""
        texts, (first, *later) = dict(replies), _lineage(script, turn)
        messages = list(_new_messages(script[first].row))
        for earlier, at in list(zip([first, *later], later, strict=False))[left_out:]:
            reply = script[earlier].reply
            live = [{"role": "assistant", "content": texts.get(earlier, "")}]
            messages += chain(live if reply is None else reply, _new_messages(script[at].row))
        return messages

    def _row(self, script: Script, turn: int, replies: _Replies, left_out: int = 0) -> Row:
        row = script[turn].row
        if script[turn].follows is None and not isinstance(row.prompt, list):
            return row
        messages = self._messages(script, turn, replies, left_out)
        return replace(row, prompt=for_template(messages))

    def _limit(self, turn: ScriptTurn) -> int:
        return reply_budget(self._budget, turn.row.max_new_tokens).prompt_limit

    def _encode(
        self, script: Script, turn: int, replies: _Replies, left_out: int = 0
    ) -> _Encoded | None:
        """Tokenize a turn, or return None if it is over the limit."""
        row = self._row(script, turn, replies, left_out)
        found = self._encoder_for(script[turn]).encode(row, self._limit(script[turn]))
        return None if found is None else _Encoded(np.array(found[0], np.int32))

    def _truncated(
        self, script: Script, turn: int, replies: _Replies, least: int = 0
    ) -> _Encoded | None:
        """Drop `least` or more of the oldest exchanges, and then cut the user's text, to fit."""
        if self._spec.overlong != "truncate":
            return None
        most = max(len(_lineage(script, turn)) - 2, 0)
        attempt = lru_cache(lambda left_out: self._encode(script, turn, replies, left_out))
        enough, step = least, 1
        while enough < most and not attempt(enough):  # The answer is usually near `least`.
            least, enough, step = enough + 1, min(enough + step, most), 2 * step
        left_out = bisect_left(range(enough), True, least, key=lambda count: bool(attempt(count)))
        if found := attempt(left_out):
            return _Encoded(found.ids, self._messages(script, turn, replies, left_out), left_out)
        encoder, limit = self._encoder_for(script[turn]), self._limit(script[turn])
        row = encoder.shortened(self._row(script, turn, replies, most), limit)
        ids, cut = encoder.encode(row, limit) or ((), None)
        if cut:  # Only texts were cut. The other fields go to the server as they were.
            whole = self._messages(script, turn, replies, most)
            cut = [{**old, "content": new["content"]} for old, new in zip(whole, cut, strict=True)]
        return _Encoded(np.array(ids, np.int32), cut) if ids else None

    def _encode_live(self, conversation: int, turn: int, replies: _Replies) -> _Encoded:
        script = self._conversations[conversation][0]
        with errors_located_at(script[turn].row):
            found = self._encode(script, turn, replies) or self._truncated(script, turn, replies)
            if found is None:
                raise DatasetError(
                    f"by turn {turn + 1} the live history is over the limit of "
                    f"{self._limit(script[turn]):,} tokens; use --overlong truncate, or lower "
                    "--turns or --max-new-tokens"
                )
        return found

    def _tool_findings(self, scripts: list[Script]) -> list[Finding]:
        turns, tokenizer = list(chain.from_iterable(scripts)), self._tokenizer
        used = {
            "tools": any(turn.tools for turn in turns),
            "tool_calls": any("tool_calls" in m for turn in turns for m in turn.reply or ()),
        }
        return [
            Finding(
                "unused_column",
                f"the chat template of `{tokenizer.name_or_path}` ignores `{name}`, so the prompts "
                "are shorter than the file's; use a model that can call tools",
            )
            for name, is_used in used.items()
            if is_used and tokenizer is not None and not template_uses(tokenizer, name)
        ]

    @property
    def summary(self) -> str:
        parts = [size_summary(self.count, len(self._lengths))]
        if max(self._lengths):
            parts.append(f"{span(min(self._lengths), max(self._lengths))} tokens in")
        if self.is_live:
            parts.append("plus the live replies")
        return ", ".join(parts)

    def turns(self, conversation: int) -> Sequence[Turn]:
        origin = self._conversations[0][0][0].at_s or 0
        return [
            Turn(
                after=turn.after,
                think_s=turn.think_s,
                at_s=None if turn.at_s is None else max(turn.at_s - origin, 0),
            )
            for turn in self._conversations[conversation][0]
        ]

    def _whole(
        self, conversation: int, turn: int, replies: Mapping[int, LiveReply]
    ) -> tuple[_Encoded, _Replies]:
        script, encoded, longest = self._conversations[conversation]
        if texts := tuple((at, replies[at].text) for at in _live_turns(script, turn)):
            return self._live_prompt(conversation, turn, texts), texts
        known = encoded[turn]
        return _Encoded(np.concatenate([longest[: known.shared], known.ids]), known.shortened), ()

    def prompt(self, conversation: int, turn: int, replies: Mapping[int, LiveReply]) -> TurnPrompt:
        script = self._conversations[conversation][0]
        (found, texts), own = self._whole(conversation, turn, replies), script[turn]
        messages, reused = None, 0
        if self._with_messages:
            messages = found.shortened or self._messages(script, turn, texts)
        if texts and self._tokenizer is not None:
            last = texts[-1][0]
            earlier, _ = self._whole(conversation, last, replies)
            reused = reused_tokens(
                found.ids, earlier.ids, reply_ids(replies[last], self._tokenizer)
            )
        return TurnPrompt(
            input_ids=found.ids.tolist(),
            messages=messages,
            max_new_tokens=reply_budget(self._budget, own.row.max_new_tokens).max_new_tokens,
            ignore_eos=own.row.ignore_eos,
            tools=own.tools,
            blocks=text_blocks(found.ids),
            reused_tokens=reused,
        )
