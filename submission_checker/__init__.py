"""Reading and checking the logs of MLPerf runs."""

from submission_checker.detail_log import DetailLog, LogError, read_detail_log

__all__ = ["DetailLog", "LogError", "read_detail_log"]
