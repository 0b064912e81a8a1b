"""Progress bars, for a terminal."""

import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING

from provision import api
from provision.cli.output import format_progress

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class ProgressBars(ExitStack):
    """A listener. rich is loaded at the first event, so that a command with nothing to do never waits for it."""

    def __init__(self) -> None:
        super().__init__()
        self._display: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._lock = threading.Lock()

    def __call__(self, event: "api.Event") -> None:
        with self._lock:
            display = self._display = self._display or self.enter_context(_create_display())
            if isinstance(event, api.Notice):
                display.console.print(event.text)
                return
            if event.title not in self._tasks:
                self._tasks[event.title] = display.add_task(event.title, total=event.total, amount="")
            task = self._tasks[event.title]
            shown = format_progress(event.completed, event.total, event.unit) if event.total else ""
            display.update(task, completed=event.completed, total=event.total, amount=shown)
            if event.state != "running":
                elapsed = next(candidate.elapsed or 0 for candidate in display.tasks if candidate.id == task)
                display.remove_task(self._tasks.pop(event.title))
                display.console.print(f"{event.title}: {event.state} in {elapsed:.1f} s")


def _create_display() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[amount]}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
