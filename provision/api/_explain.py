"""`explain`: the causes in a saved log."""

from pathlib import Path

from provision.explain import Cause, explain_file


def explain(path: str | Path) -> tuple[Cause, ...]:
    """Return the causes in the log at `path`, most probable first; empty if the environment is not the cause."""
    return explain_file(Path(path))
