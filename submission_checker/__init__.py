"""Read the logs of MLPerf runs, verify compliance tests, and check submission trees."""

from submission_checker.detail_log import DetailLog, LogError, read_detail_log

__all__ = ["DetailLog", "LogError", "read_detail_log"]
