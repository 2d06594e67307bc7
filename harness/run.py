"""One mode's run, as far as it has come, and the result that this makes."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from backends import BackendInfo
from dataset import Prepared
from harness import run_folder
from harness.deviations import accuracy_targets, deviations
from harness.ledger import Ledger
from harness.load import Load, Mode
from harness.metrics import measure, spread, with_loadgen_figures
from harness.result import ClientCost, RequestCounts, RunResult, Status, TokenCounts
from harness.settings import Settings
from harness.system import describe_system, peak_rss_mib
from harness.verdict import failure_reasons, logged_errors, missed_rules
from submission_checker import DetailLog


@dataclass(slots=True)
class Run:
    settings: Settings
    mode: Mode
    folder: Path
    load: Load
    """The load in the settings, with the rate filled in where the run sized itself."""
    info: BackendInfo | None = None
    prepared: Prepared | None = None
    ledger: Ledger = field(init=False)

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.folder / run_folder.REQUESTS)

    def start_afresh(self) -> None:
        self.ledger = Ledger(self.folder / run_folder.REQUESTS)
        for log in self.folder.glob(run_folder.LOADGEN_LOGS):
            log.unlink()

    def finished(self, log: DetailLog) -> RunResult:
        if self.ledger.failed:
            return self._result("failed", failure_reasons(self.ledger.rows))
        if self.mode == "accuracy":
            reasons = logged_errors(log)
        else:
            reasons = missed_rules(log, self.load) + logged_errors(log)
        return self._result("invalid" if reasons else "valid", reasons, log)

    def aborted(self, cause: Exception) -> RunResult:
        reasons = failure_reasons(self.ledger.rows)
        if not any(str(cause) in reason for reason in reasons):
            reasons.insert(0, str(cause))
        return self._result("failed", reasons)

    def interrupted(self) -> RunResult:
        ended = len(self.ledger.rows)
        reason = f"stopped by a signal after {ended:,} request{'' if ended == 1 else 's'} had ended"
        return self._result("interrupted", [reason, *failure_reasons(self.ledger.rows)])

    def _result(
        self, status: Status, reasons: list[str], log: DetailLog | None = None
    ) -> RunResult:
        """`log` is that of a run in which every request succeeded."""
        rows = self.ledger.rows
        completed = [row for row in rows if row.error is None]
        tokens = TokenCounts(
            input=sum(row.input_tokens for row in completed),
            output=sum(row.output_tokens for row in completed),
        )
        figures = measure(rows, whole=log is not None)
        if log is not None and self.mode == "performance":
            figures = with_loadgen_figures(figures, log, tokens.output)
        return RunResult(
            benchmark=self.settings.benchmark.name,
            scenario=self.settings.scenario,
            mode=self.mode,
            backend=self.info.name if self.info else self.settings.backend,
            model=self.info.model if self.info else self.settings.model,
            status=status,
            reasons=reasons,
            deviations=[
                *deviations(self.settings, self.mode, self.prepared),
                *(self.info.deviations if self.info else ()),
            ],
            requests=RequestCounts(
                issued=self.ledger.issued, completed=len(completed), failed=self.ledger.failed
            ),
            tokens=tokens,
            last_reply_s=max((row.done_s for row in rows), default=None),
            **vars(figures),
            speculation=self.ledger.drafts.summary(self.info.speculative_steps)
            if self.info
            else None,
            client=ClientCost(
                cpu_s=round(self.ledger.cpu_s, 3),
                peak_rss_mib=peak_rss_mib(),
                send_lag_ms=spread(row.sent_s - row.scheduled_s for row in rows),
            ),
            settings=self._effective_settings(),
            system=describe_system(),
        )

    def _effective_settings(self) -> dict[str, Any]:
        settings, data = self.settings, self.settings.data
        return {
            "round": settings.round,
            "dataset": str(data.path),
            "dataset_sha256": data.sha256,
            "prompt_column": data.prompt_column,
            "reference_column": data.reference_column,
            "samples": len(data.rows),
            "tokenizer": data.tokenizer,
            "max_input_tokens": data.max_input_tokens,
            "max_new_tokens": data.max_new_tokens,
            "overlong": data.overlong,
            "ignore_eos": settings.ignore_eos,
            "sampling": asdict(settings.benchmark.sampling),
            "seed": settings.seed,
            "accuracy_targets": accuracy_targets(settings, self.prepared),
            "user_conf": settings.user_conf and str(settings.user_conf.absolute()),
            "loadgen": asdict(self.load),
            "self_sized": self.load.target_qps != settings.load.target_qps,
            "max_concurrency": settings.max_concurrency,
            "stall_timeout_s": settings.stall_timeout_s,
            "context_length": self.info and self.info.context_length,
            "backend": self.info and dict(self.info.settings),
        }
