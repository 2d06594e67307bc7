"""LoadGen as a load source. Each run of it has a process of its own."""

import asyncio
import json
import signal
import struct
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from accuracy.log import logged_text
from accuracy.scripts import script_of
from backends import RequestError
from dataset import Tokenizer
from harness.load import loadgen_child
from harness.load.loadgen_child import QUERY, REPLY
from harness.load.loadgen_settings import MIN_REPLY_TOKENS, LoadGenSettings, poisson_offsets_ns
from harness.load.loadgen_verdict import read_verdict
from harness.load.source import LoadSource, LoadVerdict, Query, RunClock
from harness.results.metrics import Metrics
from loadgen_harness.mlperf_files import AUDIT_CONFIG, DETAIL_LOG, USER_CONF
from loadgen_harness.result import Mode, RequestRecord
from submission_checker.detail_log import read_detail_log
from submission_checker.verification import audit_config

LogEncoder = Callable[[Sequence[int], str], bytes]
"""Makes a reply's entry in the accuracy log, from its ids and its text."""


def _packed_ids(token_ids: Sequence[int], text: str = "") -> bytes:
    return struct.pack(f"<{len(token_ids)}i", *token_ids)


def log_encoder(scorer: str, tokenizer: "Tokenizer | None") -> LogEncoder:
    """Choose what the scorer's official script reads: token ids, or the text."""
    script = script_of(scorer)

    def encode_text(token_ids: Sequence[int], text: str) -> bytes:
        if not text and tokenizer is not None:
            text = str(tokenizer.decode(list(token_ids), skip_special_tokens=True))
        return logged_text(text, script)

    return _packed_ids if script.log_holds == "ids" else encode_text


class LoadGenError(Exception):
    """LoadGen's process ended before the run did."""


class LoadGen(LoadSource):
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        load: LoadGenSettings,
        mode: Mode,
        folder: Path,
        encode: LogEncoder,
    ) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._load, self._mode, self._folder = process, load, mode, folder
        self._replies, self._queries, self._errors = process.stdin, process.stdout, process.stderr
        self._encode = encode
        poisson = load.scenario == "Server"
        self.clock = RunClock(
            poisson_offsets_ns(load.schedule_rng_seed, load.qps) if poisson else None
        )

    async def queries(self) -> AsyncIterator[Query]:
        """Yield each query as it is issued. Ends once all are answered and the logs are written."""
        with suppress(asyncio.IncompleteReadError):
            while True:
                issued_at, query_id, sample = QUERY.unpack(
                    await self._queries.readexactly(QUERY.size)
                )
                yield Query(query_id, sample, self.clock.schedule_next(issued_at))
        output = (await self._errors.read()).decode(errors="replace").strip()
        if status := await self._process.wait():
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise LoadGenError(f"LoadGen's process died ({cause}). {output[-500:]}".strip())

    def first_token(self, query: Query, token_ids: Sequence[int]) -> None:
        if not self._load.times_whole_replies:
            self._send(False, query, _packed_ids(token_ids[:1]), 1)

    def check_reply(self, output_tokens: int) -> None:
        if output_tokens < MIN_REPLY_TOKENS and not self._load.times_whole_replies:
            raise RequestError(
                f"the reply has {'one token' if output_tokens else 'no tokens'}, and LoadGen needs "
                f"{MIN_REPLY_TOKENS} to time it, so it counts as failed"
            )

    def complete(
        self, query: Query, record: RequestRecord, token_ids: Sequence[int], text: str = ""
    ) -> None:
        """Pass the reply on, with the server's count: ids made from text may be fewer or more.

        LoadGen hangs on a lost sample, so a failure is an empty reply, for which it logs an error.
        """
        data = b"" if record.error else self._encode(token_ids, text)
        self._send(True, query, data, 0 if record.error else record.output_tokens)

    def verdict(self, metrics: Metrics) -> LoadVerdict:
        log = read_detail_log(self._folder / DETAIL_LOG)
        return read_verdict(log, self._load, self._mode, metrics)

    def _send(self, complete: bool, query: Query, data: bytes, count: int) -> None:
        if not self._replies.is_closing():
            self._replies.write(REPLY.pack(complete, query.id, count, len(data)) + data)


@asynccontextmanager
async def start_loadgen(
    load: LoadGenSettings,
    mode: Mode,
    total_samples: int,
    folder: Path,
    encode: LogEncoder = _packed_ids,
) -> AsyncIterator[LoadGen]:
    """Start the run. Leaving the block before its end aborts it."""
    (folder / USER_CONF).write_text(load.as_user_conf(total_samples), encoding="utf-8")
    if load.audit:
        (folder / AUDIT_CONFIG).write_text(audit_config(load.audit), encoding="utf-8")
    job = {
        "audit_config": str(folder / AUDIT_CONFIG) if load.audit else "",
        "scenario": load.scenario,
        "mode": "AccuracyOnly" if mode == "accuracy" else "PerformanceOnly",
        "settings": _test_settings(load),
        "total_samples": total_samples,
        "loaded_samples": load.samples_in_use(mode, total_samples),
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", loadgen_child.__file__, json.dumps(job), folder),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,  # Signals to the terminal's process group are ours to handle.
    )
    try:
        yield LoadGen(process, load, mode, folder, encode)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


def _test_settings(load: LoadGenSettings) -> dict[str, float]:
    settings: dict[str, float] = {
        "use_token_latencies": not load.times_whole_replies,
        "sample_concatenate_permutation": True,
        "min_duration_ms": load.min_duration_ms,
        "min_query_count": load.min_queries,
        "qsl_rng_seed": load.qsl_rng_seed,
        "sample_index_rng_seed": load.sample_index_rng_seed,
        "schedule_rng_seed": load.schedule_rng_seed,
        "offline_expected_qps": load.qps,
        "server_target_qps": load.qps,
        "single_stream_expected_latency_ns": 1e9 / load.qps,
        "server_target_latency_ns": round((load.latency_limit_ms or 0) * 1e6),
    }
    if load.ttft_limit_ms and load.tpot_limit_ms:
        settings["ttft_latency"] = round(load.ttft_limit_ms * 1e6)
        settings["tpot_latency"] = round(load.tpot_limit_ms * 1e6)
    return settings
