"""Draft heads on the CPU: a DeepSeek-style MTP layer or an EAGLE-3 head."""

from collections.abc import Sequence

import numpy as np

from mtp_engine.cpu.buffers import activations
from mtp_engine.cpu.kernels.tile import INT8
from mtp_engine.cpu.layer import Layer, Workspace
from mtp_engine.cpu.program import Program, Team
from mtp_engine.cpu.weights import Matrix, Packer, pack, pack_int8
from mtp_engine.heads import Eagle3, HeadCheckpoint
from mtp_engine.model_config import read_norm
from mtp_engine.runner import Span
from mtp_engine.types import Floats


class CpuHead:
    """Both kinds are three stages, of which the entry points run different ones:

    project: the target's features become a state
    enter:   a state and a token's embedding become the layer's input, and go into its cache
    leave:   the layer's output becomes logits and the next state
    """

    def __init__(
        self,
        head: HeadCheckpoint,
        target: Workspace,
        embedding: Matrix,
        lm_head: Matrix,
        team: Team,
    ) -> None:
        self._team, self._head, self._batch = team, head, target.batch
        # Rounding a head changes only its guesses, but MLPerf forbids it for a reference head.
        packer = Packer(INT8 if head.self_trained else None)
        space = Workspace(head.config, target.capacity, target.batch, packer)
        self._space = space
        size, rows = head.config.hidden_size, target.capacity.rows
        self._embedded, self._state = activations(rows, size), activations(rows, size)
        self._pair = activations(rows, 2 * size)
        self._next_state = activations(rows, size)
        self._vocabulary = head.vocabulary
        self.logits = activations(target.capacity.outputs, head.tokens)

        own = head.tensors if head.eagle3 else head.layer
        self._embedding = embedding
        if "embed_tokens.weight" in own or size != target.config.hidden_size:
            table = own.read("embed_tokens.weight", head.config.vocab_size, size)
            self._embedding = pack(space.arena, table)

        if (output := head.read_output(target.config.hidden_size)) is not None:
            lm_head = pack(space.arena, output)
        elif head.vocabulary is not None:
            rows_kept = lm_head.rows(head.vocabulary)
            is_rounded = head.self_trained or lm_head.gains is not None
            lm_head = (pack_int8 if is_rounded else pack)(space.arena, rows_kept)

        project, enter, leave = Program(), Program(), Program()
        self._features = self._state
        if head.eagle3:
            if head.eagle3.taps:
                self._features = self._project_taps(project, head.eagle3, target.config.hidden_size)
            self._build_eagle3(enter, leave, head.eagle3, lm_head)
        else:
            self._build_mtp(enter, leave, lm_head)
        head.require_all_read()
        self._ingest = project + enter
        self._draft = project + enter + leave
        self._chain = enter + leave

    def ingest(self, spans: Sequence[Span], features: Floats) -> None:
        self._features[: len(features)] = features
        self._run(self._ingest, spans)

    def draft(self, spans: Sequence[Span], features: Floats) -> tuple[list[int], Floats]:
        self._features[: len(features)] = features
        return self._likeliest(self._run(self._draft, spans))

    def chain(self, spans: Sequence[Span], states: Floats) -> tuple[list[int], Floats]:
        self._state[: len(states)] = states
        return self._likeliest(self._run(self._chain, spans))

    def guesses(self, output: int, temperature: float, least: float) -> dict[int, float]:
        logits = self.logits[output]
        weights = np.exp((logits - logits.max()) * np.float32(1 / temperature))
        total = weights.sum()
        likely = np.flatnonzero(weights >= least * total)
        tokens = likely if self._vocabulary is None else self._vocabulary[likely]
        return dict(zip(tokens.tolist(), (weights[likely] / total).tolist(), strict=True))

    def _run(self, program: Program, spans: Sequence[Span]) -> int:
        rows, outputs = self._batch.load(spans)
        self._embedded[:rows] = self._embedding.rows(self._batch.tokens[:rows])
        self._team.run(program)
        return outputs

    def _likeliest(self, outputs: int) -> tuple[list[int], Floats]:
        best = self.logits[:outputs].argmax(axis=1)
        tokens = best if self._vocabulary is None else self._vocabulary[best]
        return tokens.tolist(), self._next_state[:outputs]

    def _norm(self, program: Program, x: Floats, weight: Floats, out: Floats) -> None:
        program.norm(self._batch.rows, x, weight, self._head.config.norm_eps, out)

    def _pair_up(self, program: Program, embedding_norm: str, state_norm: str) -> Floats:
        """Norm the embedding and the state, and lay them side by side. Return the state's half."""
        config, tensors, size = self._head.config, self._head.layer, self._head.config.hidden_size
        self._norm(program, self._embedded, read_norm(config, tensors, embedding_norm), self._pair)
        self._norm(
            program, self._state, read_norm(config, tensors, state_norm), self._pair[:, size:]
        )
        return self._pair[:, size:]

    def _finish(self, program: Program, norm: Floats, lm_head: Matrix, chain_normed: bool) -> None:
        space, outputs = self._space, self._batch.output_count
        program.copy(outputs, space.residual, self._next_state, self._batch.output_rows)
        normed = self._next_state if chain_normed else space.normed
        program.norm(outputs, self._next_state, norm, space.config.norm_eps, normed)
        program.linear(outputs, normed, lm_head, self.logits)

    def _build_mtp(self, enter: Program, leave: Program, lm_head: Matrix) -> None:
        space, tensors, size = self._space, self._head.layer, self._head.config.hidden_size
        self._pair_up(enter, "enorm", "hnorm")
        # Never rounded: its inputs are large in a few directions, which its weights must cancel.
        projection = pack(space.arena, *tensors.linear("eh_proj", size, 2 * size))
        enter.linear(self._batch.rows, self._pair, projection, space.residual)
        layer = Layer(space, tensors, space.config.layers - 1)
        layer.write_cache(enter)
        layer.update_residual(leave)
        norm = read_norm(space.config, tensors, "shared_head.norm")
        self._finish(leave, norm, lm_head, chain_normed=True)

    def _project_taps(self, program: Program, eagle3: Eagle3, tap_size: int) -> Floats:
        space, tensors, width = self._space, self._head.tensors, len(eagle3.taps) * tap_size
        features = activations(space.capacity.rows, width)
        if eagle3.norm_before_fc:
            self._norm(
                program, features, read_norm(space.config, tensors, "input_norm", width), features
            )
        if eagle3.norm_each_tap:
            for index, tap in enumerate(np.hsplit(features, len(eagle3.taps))):
                self._norm(
                    program,
                    tap,
                    read_norm(space.config, tensors, f"fc_norm.{index}", tap_size),
                    tap,
                )
        fc = pack(space.arena, *tensors.linear("fc", space.config.hidden_size, width))
        program.linear(self._batch.rows, features, fc, self._state)
        return features

    def _build_eagle3(
        self, enter: Program, leave: Program, eagle3: Eagle3, lm_head: Matrix
    ) -> None:
        space, tensors, size = self._space, self._head.tensors, self._head.config.hidden_size
        normed = self._pair_up(enter, "input_layernorm", "hidden_norm")
        residual = normed if eagle3.norm_before_residual else self._state
        enter.copy(self._batch.rows, residual, space.residual)
        layer = Layer(space, self._head.layer, 0, input_size=2 * size)
        layer.write_cache(enter, self._pair)
        layer.update_residual(leave)
        self._finish(leave, read_norm(space.config, tensors, "norm"), lm_head, eagle3.norm_output)
