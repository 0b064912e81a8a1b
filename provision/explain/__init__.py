"""Names the cause of a failed build or import from its log."""

import io
from pathlib import Path
from typing import BinaryIO

from provision.explain.causes import Cause, determine_causes, format_conflict_fix, get_generic_fix
from provision.explain.findings import read_findings
from provision.explain.reader import decode_stream, read_chunks
from provision.utils.errors import InputError

__all__ = ["Cause", "explain_file", "explain_stream", "explain_text", "format_conflict_fix", "get_generic_fix"]


def explain_text(text: str) -> tuple[Cause, ...]:
    """Return the causes in a tool's output, most probable first; empty if the environment is not the cause."""
    return determine_causes(read_findings(read_chunks(io.StringIO(text, newline=None))))


def explain_stream(stream: BinaryIO, name: str = "the log") -> tuple[Cause, ...]:
    """Like `explain_text`, for a log of any size in UTF-8 or UTF-16. An empty or binary log is rejected."""
    return determine_causes(read_findings(decode_stream(stream, name)))


def explain_file(path: Path) -> tuple[Cause, ...]:
    try:
        file = path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"`{path}` does not exist", "check the path, or pipe the log to `provision explain -`"
        ) from None
    except IsADirectoryError:
        raise InputError(f"`{path}` is a directory", "name the log file") from None
    with file:
        return explain_stream(file, f"`{path}`")
