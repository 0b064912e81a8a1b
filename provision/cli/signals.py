"""SIGTERM and SIGHUP unwind the command as Ctrl-C does, which terminates its subprocesses."""

import _signal  # type: ignore[import-not-found]  # `signal` takes 3 ms to load
import os

_CLEANUP_TIMEOUT_SECONDS = 5
_received_signals: list[int] = []


def install_signal_handlers() -> None:
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(_signal, name, None)
        if number and _signal.getsignal(number) == _signal.SIG_DFL:  # `nohup` ignores SIGHUP
            _signal.signal(number, _handle_signal)


def exit_if_signalled() -> None:
    """Exit with the shell's status for the first signal, 128 plus its number."""
    if _received_signals:
        try:
            from provision.utils.process import all_subprocesses

            all_subprocesses.stop()
        finally:
            os._exit(128 + _received_signals[0])


def _handle_signal(number: int, frame: object) -> None:
    _received_signals.append(number)
    if len(_received_signals) == 1:  # a second signal must not interrupt the cleanup
        import threading

        # Unwinding waits for worker threads, and one may be blocked on a lock or a download.
        threading.Timer(_CLEANUP_TIMEOUT_SECONDS, exit_if_signalled).start()
        raise SystemExit(128 + number)
