"""Checks as text, in the format that a bundle prints too."""

from collections.abc import Sequence

import msgspec

from provision.standalone import probe_runner
from provision.utils.checks import Check


def format_checks(checks: Sequence[Check]) -> list[str]:
    """One entry for each check, with aligned columns."""
    return probe_runner.format_checks(msgspec.to_builtins(list(checks)))
