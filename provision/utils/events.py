"""Progress events. The library emits them; a caller's listener shows them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

Unit = Literal["bytes", "files"]


class Notice(msgspec.Struct, frozen=True, kw_only=True):
    """A message that remains in the output."""

    text: str


class Step(msgspec.Struct, frozen=True, kw_only=True):
    """The progress of a named step. Several steps may be active at once, on any thread."""

    title: str
    state: Literal["running", "done", "failed"] = "running"
    completed: int = 0
    total: int | None = None
    unit: Unit = "files"


Event = Notice | Step
Listener = Callable[[Event], None]
ProgressCallback = Callable[[int, int | None], None]


def ignore_event(event: Event) -> None:
    """The listener of a caller that wants no progress."""


@contextmanager
def report_step(
    listener: Listener, title: str, total: int | None = None, unit: Unit = "files"
) -> Iterator[ProgressCallback]:
    """Announce a step, and yield `advance(completed, total)`; a total of None keeps the last one."""
    latest = Step(title=title, total=total, unit=unit)

    def advance_progress(completed: int, total: int | None = None) -> None:
        nonlocal latest
        latest = msgspec.structs.replace(latest, completed=completed, total=total or latest.total)
        listener(latest)

    listener(latest)
    try:
        yield advance_progress
    except BaseException:
        listener(msgspec.structs.replace(latest, state="failed"))
        raise
    listener(msgspec.structs.replace(latest, state="done", completed=latest.total or latest.completed))
