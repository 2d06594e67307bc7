"""Synthetic conversations: random words, of exact lengths, with shared prefixes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dataset.tokenize.budget import LengthBudget
from dataset.tokenize.tokenizer import Tokenizer, encode_prompt
from dataset.types import DatasetError, Message
from dataset.workloads.options import output_lengths, refuse_flags, refuse_turn_flags, span
from dataset.workloads.tokens import (
    Lengths,
    RandomWords,
    common_length,
    reply_ids,
    reused_tokens,
    stable_hash,
)
from dataset.workloads.types import LiveReply, Turn, TurnPrompt
from loadgen_harness.console import counted
from loadgen_harness.findings import Finding
from loadgen_harness.spec import WorkloadSpec


def check_synthetic(spec: WorkloadSpec) -> None:
    if spec.input_len is None:
        raise DatasetError("synthetic prompts need a length; give --input-len, or a --dataset")
    Lengths.parse(spec.input_len, "--input-len")
    refuse_flags(spec, ("block_size", "shrink", "prompt_column"), "is not for synthetic prompts")
    if spec.overlong != "refuse":
        raise DatasetError("--overlong is not for synthetic prompts; give lengths that fit")
    if not spec.shared_prefix_len:
        refuse_flags(spec, ["prefix_groups"], "needs --shared-prefix-len")
    if (spec.turns or 1) == 1:
        refuse_turn_flags(spec)
    if spec.history == "recorded" and spec.output_len is None:
        raise DatasetError("--history recorded needs the replies' length; give --output-len")


@dataclass(frozen=True, slots=True)
class _Template:
    """The tokens that the chat template puts around the random words."""

    opening: Sequence[int] = ()
    closing: Sequence[int] = ()
    before_reply: Sequence[int] = ()
    after_reply: Sequence[int] = ()


def _find_template(words: RandomWords, system: list[Message], turns: int) -> _Template:
    """Template a conversation twice, with other words, and keep the tokens that stay."""
    roles = ("user", "assistant", "user")[: 3 if turns > 1 else 1]

    def encoded(word: int) -> tuple[int, ...]:
        text = words.writer.text([word])
        messages = [*system, *({"role": role, "content": text} for role in roles)]
        return encode_prompt(messages if len(messages) > 1 else text, words.tokenizer)

    one, other = map(encoded, words.writer.ids[:2])
    cuts = [at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]]
    if len(one) != len(other) or len(cuts) != len(roles):
        raise DatasetError(
            f"the chat template of `{words.tokenizer.name_or_path}` rewrites its messages, so "
            "synthetic turns cannot have exact lengths; use a --dataset of conversations"
        )
    parts = [one[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, None], strict=True)]
    return _Template(parts[0], parts[-1], *parts[1:-1])


class SyntheticConversations:
    """Each prompt is the last one, its reply, and --input-len more tokens, template included."""

    def __init__(
        self,
        spec: WorkloadSpec,
        tokenizer: "Tokenizer | None",
        budget: LengthBudget,
        with_messages: bool,
    ) -> None:
        self._spec, self._budget, self._with_messages = spec, budget, with_messages
        self._words = RandomWords(tokenizer)
        self._inputs = Lengths.parse(spec.input_len or 1, "--input-len")
        self._outputs = output_lengths(spec)
        later = range((spec.turns or 1) - 1)
        self._turns = [Turn(), *(Turn(after=(at,), think_s=spec.think_time or 0.0) for at in later)]
        self.count = spec.samples
        self.is_live = bool(later) and spec.history != "recorded"
        self.findings: list[Finding] = []
        system = spec.system_prompt
        self._system = [{"role": "system", "content": system}] if system else []
        self._system_tokens = self._length_of(system or "")
        self._lead_tokens = self._length_of(self._words.writer.text([]))
        self._template = self._choose_template()
        self._check_budget()

    def _length_of(self, text: str) -> int:
        return len(self._words.tokenizer.encode(text, add_special_tokens=False))

    def _choose_template(self) -> _Template:
        """Use the chat template, unless ids are sent and the lengths leave no room for it."""
        is_needed = self._with_messages or bool(self._system)
        if not is_needed and not self._words.tokenizer.chat_template:
            return _Template()
        template = _find_template(self._words, self._system, len(self._turns))
        first = len(template.opening) + len(template.closing) - self._system_tokens
        later = len(template.after_reply) + max(len(template.before_reply), len(template.closing))
        shortest, inputs = max(first, later) + 1, self._inputs
        if (inputs.normal.mean if inputs.normal else inputs.least) >= shortest:
            self._inputs = replace(inputs, least=max(inputs.least, shortest))
            return template
        if is_needed:
            raise DatasetError(
                f"--input-len {self._spec.input_len} leaves no room for the chat template; "
                f"use {shortest} or more"
            )
        return _Template()

    def _check_budget(self) -> None:
        turns, outputs = len(self._turns), self._outputs
        budget = replace(self._budget, max_new_tokens=outputs.most) if outputs else self._budget
        shared = (self._spec.shared_prefix_len or 0) + self._system_tokens
        asked = shared + turns * self._inputs.most
        with_replies = asked + (turns - 1) * budget.max_new_tokens
        longest, limit = with_replies if outputs else asked, budget.prompt_limit
        over = (
            f"the limit is {limit:,} with a reply of {budget.max_new_tokens:,}. Lower --input-len, "
            f"{'--turns, ' * (turns > 1)}{'--shared-prefix-len, ' * (shared > 0)}or the replies' "
            f"length, or raise {budget.context_flag}"
            f"{' and --max-input-tokens' * (with_replies > budget.max_input_tokens)}"
        )
        if longest > limit:
            raise DatasetError(f"the longest synthetic prompt has {longest:,} tokens, and {over}")
        if with_replies > limit:
            text = f"long replies can take a prompt to {with_replies:,} tokens, and {over}"
            self.findings.append(Finding("prompt_length", text))

    @property
    def summary(self) -> str:
        spec, inputs, outputs = self._spec, self._inputs, self._outputs
        out = span(outputs.least, outputs.most) if outputs else None
        parts = [
            f"Synthetic prompts: {span(inputs.least, inputs.most)} tokens in",
            f"{out or f'up to {self._budget.max_new_tokens:,}'} out",
        ]
        if spec.shared_prefix_len:
            groups = counted(spec.prefix_groups or 1, "group")
            parts.append(f"after {spec.shared_prefix_len:,} shared tokens in {groups}")
        if len(self._turns) > 1:
            history = "live" if self.is_live else "recorded"
            parts.append(f"for {len(self._turns):,} turns with {history} history")
        return ", ".join(parts)

    def turns(self, conversation: int) -> Sequence[Turn]:
        return self._turns

    def prompt(self, conversation: int, turn: int, replies: Mapping[int, LiveReply]) -> TurnPrompt:
        spec, template, tokenizer = self._spec, self._template, self._words.tokenizer
        number = conversation + spec.skip_samples
        group = stable_hash(spec.seed, "prefix", number % (spec.prefix_groups or 1))
        prefix = self._words.draw(group, spec.shared_prefix_len or 0).tolist()
        ids, messages = [*template.opening, *prefix], list(self._system)
        blocks = [(0, len(template.opening))] if template.opening else []
        blocks += [(group, len(ids))] if prefix else []
        length, reused = len(prefix) + self._system_tokens, 0

        def add_words(role: str, count: int, at: int) -> None:
            words = self._words.draw(stable_hash(spec.seed, role, number, at), count).tolist()
            ids.extend(words)
            if self._with_messages:
                text = self._words.writer.text(words if at or role != "user" else prefix + words)
                messages.append({"role": role, "content": text})

        for at in range(turn + 1):
            if at and self.is_live:
                reply = reply_ids(replies[at - 1], tokenizer)
                reused = len(ids) + len(template.closing) + max(len(reply) - 1, 0)
                if reply and reply[-1] in template.after_reply[:1]:  # The template ends it too.
                    reply.pop()
                ids += [*template.closing, *reply, *template.after_reply]
                messages.append({"role": "assistant", "content": replies[at - 1].text})
                length += len(reply)
            elif at:
                recorded = self._new_tokens(number, at - 1)
                ids += template.before_reply
                lead = self._lead_tokens if template.before_reply else 0
                add_words("assistant", max(recorded - lead, 0), at)
                ids += template.after_reply
                length += recorded
            length += self._inputs.draw(spec.seed, "input", number, at)
            add_words("user", length - len(ids) - len(template.closing), at)
            if not self.is_live and at < len(self._turns) - 1:
                kept = common_length(template.closing, template.before_reply)
                blocks.append((stable_hash(spec.seed, number, at), len(ids) + kept))
        ids += template.closing
        if turn and self.is_live and self._with_messages:
            # The server tokenizes the reply's text again, and may get other tokens.
            ids, earlier = (list(encode_prompt(m, tokenizer)) for m in (messages, messages[:-2]))
            last = reply_ids(replies[turn - 1], tokenizer)
            reused = reused_tokens(np.array(ids), np.array(earlier), last)
        budget = replace(self._budget, max_new_tokens=self._new_tokens(number, turn))
        if len(ids) > budget.prompt_limit:
            raise DatasetError(
                f"the live history has grown to {len(ids):,} tokens by turn {turn + 1}, and the "
                f"limit is {budget.prompt_limit:,}; lower --turns, --input-len or --max-new-tokens"
            )
        return TurnPrompt(
            input_ids=ids,
            messages=messages if self._with_messages else None,
            max_new_tokens=budget.max_new_tokens,
            ignore_eos=self._outputs is not None,
            blocks=blocks,
            reused_tokens=reused,
        )

    def _new_tokens(self, number: int, turn: int) -> int:
        if self._outputs is None:
            return self._budget.max_new_tokens
        return self._outputs.draw(self._spec.seed, "output", number, turn)
