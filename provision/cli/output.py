"""Results go to stdout; progress and errors to stderr."""

import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

import typer

from provision import api

_COLOURS = {"passed": 32, "failed": 31, "skipped": 33, "error": 31, "hint": 36}


def print_json(value: object) -> None:
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(value, enc_hook=str), indent=2))


def print_checks(checks: Sequence["api.Check"]) -> None:
    for line in api.format_checks(checks):
        print(_colorize_line(line, sys.stdout))


def print_error(error: "api.ProvisionError", *, as_json: bool = False) -> None:
    for label, text in (("error", error.message), ("hint", error.hint)):
        if text:
            print(_colorize_line(f"{label}: {text}", sys.stderr), file=sys.stderr)
    if as_json:
        check = {"name": "error", "status": "failed", "detail": error.message, "fix": error.hint}
        problem = {"message": error.message, "hint": error.hint}
        conflicts = getattr(error, "conflicts", ())
        print_json({"ok": False, "error": problem, "conflicts": conflicts, "ran_on_gpu": False, "checks": [check]})


def exit_on_failure(ok: bool) -> None:
    """Exit with status 1 if the result is a failure."""
    if not ok:
        raise typer.Exit(1)


def format_progress(completed: int, total: int, unit: str) -> str:
    return f"{completed / 1e6:,.0f} of {total / 1e6:,.0f} MB" if unit == "bytes" else f"{completed} of {total}"


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _colorize_line(line: str, stream: TextIO) -> str:
    """Color the first token."""
    argument = re.match(r"\w*", line)
    if not argument or argument[0] not in _COLOURS or os.environ.get("NO_COLOR") or not is_terminal(stream):
        return line
    return f"\x1b[{_COLOURS[argument[0]]}m{argument[0]}\x1b[0m{line[argument.end() :]}"


def print_changes(changes: "Sequence[api.Change]") -> None:
    for change in changes:
        sign = "~" if change.before and change.after else "+" if change.after else "-"
        print(f"  {change.platform}  {sign} {change.name} {' -> '.join(filter(None, (change.before, change.after)))}")
