"""Drives a backend with MLPerf LoadGen and records the run."""
