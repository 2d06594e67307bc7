"""The signals that interrupt a command."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, `kill`, and the loss of the terminal unless `nohup` asks to outlive it."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]
