"""Queue one planned step on the device: draft, make one pass of the target, sample, verify.

Tokens and lengths live on the device, since how many drafts a step accepts decides the next step's
positions. The host knows only their bounds, so it can queue a step before it has read the last.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from mtp_engine.torch import sampling
from mtp_engine.torch.device import Arrays
from mtp_engine.torch.drafting import Drafter, PendingPass
from mtp_engine.torch.layout import Layout, TorchSpan
from mtp_engine.torch.runner import TorchRunner
from mtp_engine.types import Logprobs, ModelError
from mtp_engine.work import Launched, StepOutput, Work


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ModelError(
            "the device ran out of memory. Lower --max-batch-size or --context-length."
        ) from error


class DeviceWorker:
    def __init__(self, runner: TorchRunner, seq_slots: int, look_up: bool) -> None:
        self._runner, self._device = runner, runner.device
        width = runner.capacity.context_length + 1  # the last place takes surplus drafts
        self._text = self._device.zeros(seq_slots, width, dtype=torch.int64)
        self._cached = self._device.zeros(seq_slots, dtype=torch.int64)
        """By sequence slot: the positions in the target's cache."""
        self._drafter = Drafter(runner, self._text, look_up)

    def __call__(self, plan: list[Work]) -> Launched:
        if not plan:
            return list
        ordered = sorted(plan, key=lambda work: (work.reads + work.drafts, work.most_cached))
        with torch.inference_mode(), within_memory():
            download = self._device.download(self._step(ordered))

        def read() -> list[StepOutput]:
            results = dict(outcomes(ordered, download()))
            return [results[work.request_id] for work in plan]

        return read

    def _step(self, plan: Sequence[Work]) -> dict[str, Tensor]:
        self._drafter.catch_up()
        for work in plan:
            if work.most_cached == work.track.cached:  # its first step
                self._admit(work)
        facts = [(w.track.seq_slot, w.track.limit, w.reads, w.drafts, w.samples) for w in plan]
        seq_slots, limits, reads, drafts, samples = self._device.integers(*zip(*facts, strict=True))
        cached, spans = self._cached[seq_slots], list(map(_span, plan))
        # Drafts that were accepted since the host last looked may have brought the limit closer.
        drafted = torch.minimum(drafts, limits - cached - 2).clamp(min=0)
        if drafting := [index for index, work in enumerate(plan) if work.drafts]:
            [some] = self._device.integers(drafting)
            chains = [spans[index] for index in drafting]
            drafted[some] *= self._drafter.propose(chains, seq_slots[some], cached[some])

        layout = Layout(self._device, spans, cached)
        owners = seq_slots[layout.owners]
        tokens = self._text[owners, layout.positions]
        outputs, grid, prompt_lengths, state_rows = self._row_indices(plan, layout)
        result = self._runner.forward(layout, tokens, outputs)
        logits, lengths, draws = result.logits.float(), layout.positions[outputs] + 1, _draws(plan)
        text = self._text[:, : max(span.end for span in spans)]
        texts = sampling.Texts(text, owners[outputs], lengths, prompt_lengths)
        scores = sampling.penalized(self._device, logits, texts, draws)
        chosen, top = sampling.choose(self._device, scores, lengths - prompt_lengths, draws)

        accepted, last = _verify(chosen, tokens[outputs], grid.view(len(plan), -1), drafted)
        self._cached[seq_slots] = newest = torch.minimum(cached + reads + accepted, limits - 1)
        self._text[seq_slots, newest] = chosen[last].where(
            samples > 0, self._text[seq_slots, newest]
        )
        if self._runner.head:
            self._drafter.pending = PendingPass(layout, result.features, seq_slots, outputs[last])

        to_host = {"tokens": chosen, "top_logits": top, "drafted": drafted, "accepted": accepted}
        if len(state_rows):
            to_host["hidden"] = result.hidden[state_rows].float()
        counts = [work.track.sampler.params.logprobs for work in plan]
        if asked := [count for count in counts if count is not None]:
            to_host |= sampling.logprobs(logits, chosen, max(asked))
        return to_host

    def _admit(self, work: Work) -> None:
        [tokens] = self._device.integers(work.track.tokens)
        self._text[work.track.seq_slot, : len(tokens)] = tokens
        self._cached[work.track.seq_slot].fill_(work.track.cached)

    def _row_indices(self, plan: Sequence[Work], layout: Layout) -> tuple[Tensor, ...]:
        """Index the outputs (the rows with logits): each last known token and its drafts."""
        ends = list(zip(plan, layout.first_rows[1:], strict=True))
        columns = range(1 + max(work.drafts for work in plan))
        outputs = [row for work, end in ends for row in range(end - 1 - work.drafts, end)]
        grid = [[own[min(column, len(own) - 1)] for column in columns] for own in _outputs(plan)]
        prompt_lengths = [work.track.prompt_length for work in plan for _ in range(1 + work.drafts)]
        state_rows = [row for work, end in ends for row in range(end - wanted_states(work), end)]
        return self._device.integers(outputs, grid, prompt_lengths, state_rows)


def _verify(chosen: Tensor, read: Tensor, grid: Tensor, drafted: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sequence's accepted draft count, and the output that gave its newest token.

    Each output has `read` one token and `chosen` the next. `grid` has each sequence's outputs.
    As in `speculation.accept`, a chain goes on only while the target's token equals the draft.
    """
    is_draft = torch.arange(grid.shape[1] - 1, device=grid.device) < drafted[:, None]
    agrees = is_draft & (chosen[grid[:, :-1]] == read[grid[:, 1:]])
    accepted = agrees.cumprod(1).sum(1)
    return accepted, grid.gather(1, accepted[:, None])[:, 0]


def _span(work: Work) -> TorchSpan:
    rows = work.reads + work.drafts
    end = min(work.most_cached + rows, work.track.limit - 1)
    return TorchSpan(rows, work.pages, end, work.track.seq_slot)


def _outputs(plan: Sequence[Work]) -> list[range]:
    bounds = accumulate((1 + work.drafts for work in plan), initial=0)
    return [range(first, end) for first, end in pairwise(bounds)]


def _draws(plan: Sequence[Work]) -> list[sampling.Draws]:
    draws = []
    for work, rows in zip(plan, _outputs(plan), strict=True):
        shift = work.reads - work.track.prompt_length
        indices = range(work.least_cached + shift, work.most_cached + shift + len(rows))
        if work.samples:
            draws.append(sampling.Draws(work.track.sampler, rows, indices))
    return draws


def wanted_states(work: Work) -> int:
    """Count the sequence's last rows whose hidden states go to the host."""
    if work.track.wants_hidden == "last":
        return work.samples + work.drafts
    return work.reads + work.drafts if work.track.wants_hidden else 0


def outcomes(plan: Sequence[Work], arrays: Arrays) -> Iterator[tuple[int, StepOutput]]:
    """Yield each request's id and output."""
    tokens, top_logits, drafted, accepted = (
        arrays[name].tolist() for name in ("tokens", "top_logits", "drafted", "accepted")
    )
    output = state = 0
    for index, work in enumerate(plan):
        rows = range(output, output + work.samples + accepted[index])
        for row in rows:
            if not math.isfinite(top_logits[row]):
                raise ModelError(
                    f"the model gave a logit of {top_logits[row]}: its weights are damaged, "
                    "or it needs a wider --dtype"
                )
        hidden = None
        if states := wanted_states(work):
            hidden = arrays["hidden"][state : state + states - work.drafts + accepted[index]].copy()
        count = work.track.sampler.params.logprobs
        logprobs = [] if count is None else [_logprobs(arrays, row, count) for row in rows]
        own = tokens[rows.start : rows.stop]
        yield work.request_id, StepOutput(own, drafted[index], hidden, logprobs, drafted[index])
        output += 1 + work.drafts
        state += states


def _logprobs(arrays: Arrays, row: int, count: int) -> Logprobs:
    ids, values = (arrays[name][row, :count].tolist() for name in ("top_ids", "top"))
    return Logprobs(float(arrays["chosen"][row]), dict(zip(ids, values, strict=True)))
