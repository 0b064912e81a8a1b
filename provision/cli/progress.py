"""Listeners that show progress on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from provision import api
from provision.cli.output import format_progress, is_terminal


@contextmanager
def show_progress() -> Iterator["api.Listener"]:
    """Yield a listener: progress bars on a terminal, plain lines in a pipe. rich is imported at the first event."""
    if not is_terminal(sys.stderr):
        yield _LineListener()
        return
    from provision.cli.progress_bars import ProgressBars

    with ProgressBars() as bars:
        yield bars


def make_line_listener() -> "api.Listener":
    """Plain lines also on a terminal, for a command that then starts an interactive program."""
    return _LineListener()


class _LineListener:
    """A line when a step starts, at most one every ten seconds, and one when it ends."""

    def __init__(self) -> None:
        self._times: dict[str, tuple[float, float]] = {}

    def __call__(self, event: "api.Event") -> None:

        now = time.monotonic()
        if isinstance(event, api.Notice):
            text = event.text
        elif event.state != "running":
            text = f"{event.title}: {event.state} in {now - self._times.pop(event.title, (now, now))[0]:.1f} s"
        elif event.title not in self._times:
            self._times[event.title], text = (now, now), event.title
        elif now - self._times[event.title][1] > 10 and event.total:
            self._times[event.title] = (self._times[event.title][0], now)
            text = f"{event.title}: {format_progress(event.completed, event.total, event.unit)}"
        else:
            return
        sys.stderr.write(f"{text}\n")
