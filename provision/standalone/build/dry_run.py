"""Runs a project's own code in a child process that may not write files or start programs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_EFFECT = re.compile(
    r"os\.(system|exec|spawn|posix_spawn|fork\w*|remove|rename|rmdir|link|symlink|truncate|chmod|chown|utime|kill\w*)"
    r"|(subprocess|shutil|socket|sqlite3)\..*"
)


class BlockedEffect(BaseException):
    """Not an `Exception`, so that a project's handler does not continue after it."""


class EffectGuard:
    def __init__(self) -> None:
        self._is_blocking = False

    @contextmanager
    def set_blocking(self, is_blocking: bool) -> Iterator[None]:
        before, self._is_blocking = self._is_blocking, is_blocking
        try:
            yield
        finally:
            self._is_blocking = before

    def check_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_blocking and (
            _EFFECT.fullmatch(event) or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        ):
            raise BlockedEffect(event)


def run_in_child(function: Callable[[EffectGuard], None]) -> None:
    """Any failure is ignored. Nothing runs on Python 3.7, which has no audit hooks."""
    if not hasattr(sys, "addaudithook"):
        return
    sys.stdout.flush()
    sys.stderr.flush()
    child_id = os.fork()
    if child_id:
        os.waitpid(child_id, 0)
        return
    with suppress(BaseException):
        guard = EffectGuard()
        sys.dont_write_bytecode = True
        sys.addaudithook(guard.check_event)
        function(guard)
    os._exit(0)
