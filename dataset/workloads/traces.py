"""Replay a trace of lengths: order its requests, fit them to the budget, and make the prompts."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from math import isnan
from pathlib import Path

import numpy as np

from dataset import limits
from dataset.tokenize.budget import LengthBudget
from dataset.tokenize.tokenizer import Tokenizer, as_messages
from dataset.types import DatasetError
from dataset.workloads.options import chosen, output_lengths, overlong_finding, size_summary, span
from dataset.workloads.tokens import Array, RandomWords, prefix_hashes, scramble, stable_hash
from dataset.workloads.trace_files import Trace
from dataset.workloads.types import LiveReply, Turn, TurnPrompt
from loadgen_harness.findings import Finding
from loadgen_harness.spec import WorkloadSpec


def in_order(trace: Trace, rows: Array) -> tuple[Array, Array]:
    """Sort rows by conversation and then by time. Also return where each conversation starts."""
    rows = rows[np.lexsort((rows, trace.sort_times()[rows]))]
    _, firsts, inverse = np.unique(
        np.asarray(trace.conversations)[rows], return_index=True, return_inverse=True
    )
    order = np.argsort(firsts[inverse], kind="stable")
    return rows[order], np.flatnonzero(np.diff(inverse[order], prepend=-1, append=-1))


def choose_rows(trace: Trace, spec: WorkloadSpec, path: Path) -> Array:
    """Apply --skip-samples, --samples and --turns."""
    rows, starts = in_order(trace, np.arange(len(trace)))
    is_untimed = np.isnan(np.asarray(trace.times)[rows[starts[:-1]]])
    if is_untimed.any() and not is_untimed.all():
        place = trace.place(rows[starts[is_untimed.argmax()]])
        raise DatasetError(f"{place}: has no timestamp, though other rows do; add one")
    wanted = chosen(spec, len(starts) - 1, path)
    turns = np.arange(len(rows)) - np.repeat(starts[:-1], np.diff(starts))
    kept = slice(starts[wanted.start], starts[wanted.stop])
    result: Array = rows[kept][turns[kept] < (spec.turns or len(rows))]
    return result


class TraceConversations:
    """Prompts of random words, which are equal as far as their hash ids are.

    Ids are sent without the chat template, so that they share exactly what the trace says. In
    messages, the template takes the place of the first and last words.
    """

    is_live = False

    def __init__(
        self,
        trace: Trace,
        rows: Array,
        spec: WorkloadSpec,
        tokenizer: "Tokenizer | None",
        budget: LengthBudget,
        with_messages: bool,
    ) -> None:
        self._trace, self._spec, self._with_messages = trace, spec, with_messages
        self._words = RandomWords(tokenizer)
        writer = self._words.writer
        self._opening = writer.opening if with_messages else ()
        self._closing = writer.closing if with_messages else ()
        self._shortest = len(self._opening) + len(self._closing) + 1
        self._shrink = spec.shrink or 1
        self._fixed_outputs = None
        if lengths := output_lengths(spec):
            drawn = (lengths.draw(spec.seed, "output", row) for row in range(len(trace)))
            self._fixed_outputs = np.fromiter(drawn, np.int64)
        self.findings: list[Finding] = []
        self._rows, self._starts = in_order(trace, self._fit(rows, budget))
        self.count = len(self._starts) - 1
        self._origin = float(np.fmin.reduce(np.asarray(trace.times)[self._rows]))
        self._shared_ids = _shared_id_counts(trace)
        self._is_continued = np.zeros(len(trace), bool)
        self._is_continued[np.asarray(trace.parents)[np.asarray(trace.continues) > 0]] = True

    def _lengths(self, budget: LengthBudget, shrink: int) -> tuple[Array, Array, Array]:
        """Return every row's input length, output length and limit on input."""
        inputs = np.maximum(np.asarray(self._trace.inputs) // shrink, self._shortest)
        stated = np.asarray(self._trace.outputs)
        outputs = np.where(stated < 0, budget.max_new_tokens, np.maximum(stated // shrink, 1))
        if self._fixed_outputs is not None:
            outputs = self._fixed_outputs
        elif budget.caps_rows:
            outputs = np.minimum(outputs, budget.max_new_tokens)
        most = np.full(len(inputs), min(budget.max_input_tokens, limits.STATED_TOKENS))
        if budget.context_length:
            free = np.maximum(outputs + budget.reserved_slots, budget.min_free_slots)
            most = np.minimum(most, budget.context_length - free)
        return inputs, outputs, most

    def _fit(self, rows: Array, budget: LengthBudget) -> Array:
        """Set the lengths, and return the rows that are sent."""
        trace, overlong = self._trace, self._spec.overlong
        inputs, self._outputs, most = self._lengths(budget, self._shrink)
        self._inputs = np.minimum(inputs, most)
        is_over = (inputs > most)[rows]
        if is_over.any():
            can_skip, can_cut = not is_over.all(), most[rows].min() >= self._shortest
            first = rows[is_over.argmax()]
            if not {"skip": can_skip, "truncate": can_cut}.get(overlong):
                remedies = self._shrink_remedy(rows, budget)
                remedies += ["--overlong truncate"] * bool(can_cut) + ["--overlong skip"] * can_skip
                raise DatasetError(
                    f"{is_over.sum():,} of {len(rows):,} requests are over the length budget, "
                    f"first at {trace.place(first)}: {inputs[first]:,} tokens, where a reply of "
                    f"{self._outputs[first]:,} leaves room for {max(most[first], 0):,}. "
                    f"Use {', or '.join(remedies) or 'a longer context or shorter replies'}."
                )
            count = int(is_over.sum())
            self.findings.append(overlong_finding(self._spec, count, len(rows), trace.place(first)))
            rows = rows[~is_over] if overlong == "skip" else rows
        is_short = np.asarray(trace.inputs)[rows] // self._shrink < self._shortest
        if self._with_messages and is_short.any():
            text = (
                f"{is_short.sum():,} of {len(rows):,} prompts are lengthened to {self._shortest} "
                "tokens, to hold the chat template; --api completions sends them without it"
            )
            self.findings.append(Finding("prompt_length", text))
        return rows

    def _shrink_remedy(self, rows: Array, budget: LengthBudget) -> list[str]:
        def fits(shrink: int) -> bool:
            inputs, _, most = self._lengths(budget, shrink)
            return bool((inputs <= most)[rows].all())

        shrink = bisect_left(range(limits.STATED_TOKENS), True, lo=1, key=fits)
        return [f"--shrink {shrink}, which keeps what the prompts share"] * fits(shrink)

    @property
    def summary(self) -> str:
        inputs, outputs = self._inputs[self._rows], self._outputs[self._rows]
        kind = self._trace.kind
        return (
            f"{kind[0].upper()}{kind[1:]}: {size_summary(self.count, len(self._rows))}, "
            f"{span(inputs.min(), inputs.max())} tokens in, "
            f"{span(outputs.min(), outputs.max())} out"
        )

    def turns(self, conversation: int) -> Sequence[Turn]:
        trace, think_time = self._trace, self._spec.think_time
        turns, numbers = list[Turn](), dict[int, int]()
        for row in self._rows[self._starts[conversation] : self._starts[conversation + 1]].tolist():
            after, pending, seen = set(), [row], {-1}
            while pending:  # A row that is not sent passes on what it waited for.
                if (other := pending.pop()) in numbers:
                    after.add(numbers[other])
                elif other not in seen:
                    seen.add(other)
                    pending += [trace.parents[other], *trace.joins.get(other, ())]
            numbers[row] = len(turns)
            pause = think_time if after and think_time is not None else trace.pauses[row]
            at_s = trace.times[row] - self._origin
            turns.append(
                Turn(after=tuple(sorted(after)), think_s=pause, at_s=None if isnan(at_s) else at_s)
            )
        return turns

    def prompt(self, conversation: int, turn: int, replies: Mapping[int, LiveReply]) -> TurnPrompt:
        trace, seed = self._trace, self._spec.seed
        history = [int(self._rows[self._starts[conversation] + turn])]
        while trace.continues[history[-1]]:
            history.append(trace.parents[history[-1]])
        row, first = history[0], history[-1]
        length = int(self._inputs[row])
        start, stop = len(self._opening), length - len(self._closing)

        hashes = prefix_hashes(trace.ids_of(first)) + np.uint64(stable_hash(seed))
        ends = np.arange(1, len(hashes) + 1) * trace.block_sizes[first] // self._shrink
        ends = np.minimum(ends, min(stop, trace.inputs[first] // self._shrink))
        own_key = stable_hash(seed, "row", first)
        keys = np.repeat(
            np.append(hashes, np.uint64(own_key)), np.diff(ends, prepend=0, append=stop)
        )
        words = self._words.draw(keys, stop)[start:].tolist()

        shared = slice(self._shared_ids[first])
        # The hash covers the end too, since one id may stand for a whole block or a part of it.
        ended = scramble(hashes[shared]) + ends[shared].astype(np.uint64)
        candidates = list(zip(ended.tolist(), ends[shared].tolist(), strict=True))
        for earlier in reversed(history):
            if self._is_continued[earlier]:
                end = min(int(self._inputs[earlier]) - len(self._closing), stop)
                candidates.append((stable_hash(own_key, end), end))
        blocks = [(0, start)]
        for block in candidates:
            if block[1] > blocks[-1][1]:
                blocks.append(block)
        return TurnPrompt(
            input_ids=[*self._opening, *words, *self._closing],
            messages=as_messages(self._words.writer.text(words)) if self._with_messages else None,
            max_new_tokens=int(self._outputs[row]),
            ignore_eos=self._fixed_outputs is not None or bool(trace.ignores_eos[row]),
            blocks=blocks if start else blocks[1:],
        )


def _shared_id_counts(trace: Trace) -> Array:
    """Count each row's hash ids before the first that is nowhere else in the trace."""
    ids, starts = np.asarray(trace.hash_ids), np.asarray(trace.id_starts)
    order = np.argsort(ids)
    ordered, is_new = ids[order], np.ones(len(ids) + 1, bool)
    is_new[1:-1] = ordered[1:] != ordered[:-1]
    unique = np.append(np.sort(order[is_new[:-1] & is_new[1:]]), len(ids))
    counts: Array = np.minimum(unique[np.searchsorted(unique, starts[:-1])], starts[1:])
    counts -= starts[:-1]
    return counts
