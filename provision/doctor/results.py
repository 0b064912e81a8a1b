"""Converts compatibility results and `explain` causes to checks."""

import os
import shlex
import signal
from collections.abc import Sequence
from contextlib import suppress

from provision.compat.check import check_compatibility
from provision.compat.stack import Conflict, Stack
from provision.explain import explain_text, format_conflict_fix
from provision.utils.checks import Check
from provision.utils.process import ProcessResult
from provision.utils.redact import redact_secrets

CREATE_HINT = "`provision create` makes an environment that does not depend on it"
# These rules concern what provision can install, not whether the installed tools work.
_AVAILABILITY_KINDS = ("no-such-release", "no-such-build", "toolkit-unavailable")


def make_passed_check(name: str, detail: str, fix: str | None = None) -> Check:
    return Check(name=name, status="passed", detail=_sanitize_text(detail), fix=fix and _sanitize_text(fix))


def make_skipped_check(name: str, detail: str, fix: str | None = None) -> Check:
    return Check(name=name, status="skipped", detail=_sanitize_text(detail), fix=fix and _sanitize_text(fix))


def make_failed_check(name: str, detail: str, fix: str) -> Check:
    return Check(name=name, status="failed", detail=_sanitize_text(detail), fix=_sanitize_text(fix))


def find_conflicts(stack: Stack) -> list[Conflict]:
    return [conflict for conflict in check_compatibility(stack).conflicts if conflict.kind not in _AVAILABILITY_KINDS]


def make_compatibility_check(name: str, detail: str, conflicts: Sequence[Conflict], fix: str | None = None) -> Check:
    if not conflicts:
        return make_passed_check(name, detail)
    return make_failed_check(
        name,
        "\n".join([*(conflict.message for conflict in conflicts), detail]),
        fix or format_conflict_fix(conflicts[0]),
    )


def make_explained_check(name: str, summary: str, output: str, fallback_fix: str) -> Check:
    """A failure with its cause, if `explain` finds one in `output`."""
    if causes := explain_text(output):
        return make_failed_check(name, f"{summary}: {causes[0].message}\n{causes[0].evidence}", causes[0].fix)
    return make_failed_check(name, f"{summary}: {get_last_line(output)}", fallback_fix)


def format_exit_status(run: ProcessResult) -> str:
    """Describe how a tool failed, as the predicate of a sentence."""
    if run.timed_out:
        return "hangs"
    output_suffix = f": {get_last_line(run.output)}" if run.output.strip() else ""
    with suppress(ValueError):
        return f"crashes with {signal.Signals(-run.status).name}{output_suffix}"
    return (
        f"fails with status {run.status}{output_suffix}" if run.status else f"prints unrecognized output{output_suffix}"
    )


def get_last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip()[:400]


def format_export_command(**values: object) -> str:
    """A command to paste. An empty value unsets its variable."""
    if os.name == "nt":
        return "`" + " && ".join(f'set "{name}={value}"' for name, value in values.items()) + "`"
    assignments = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in values.items() if value)
    dropped = " ".join(name for name, value in values.items() if not value)
    return (
        "`" + "; ".join(filter(None, [assignments and f"export {assignments}", dropped and f"unset {dropped}"])) + "`"
    )


def format_path_removal(variable: str, value: str, directories: Sequence[str | os.PathLike[str]]) -> str:
    """A shell command that removes `directories` from a search path."""
    unwanted = set(map(os.path.realpath, directories))
    remaining_entries = [
        entry for entry in value.split(os.pathsep) if entry and os.path.realpath(entry) not in unwanted
    ]
    return format_export_command(**{variable: os.pathsep.join(remaining_entries)})


def _sanitize_text(text: str) -> str:
    """A variable or a file name may hold bytes that are not text."""
    return redact_secrets(text).encode(errors="replace").decode()
