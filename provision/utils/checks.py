"""The report that `create`, `verify` and `doctor` give."""

from collections.abc import Iterable
from typing import Literal

import msgspec

Status = Literal["passed", "failed", "skipped"]


CheckCode = Literal["ran-on-gpu", "compiled-not-run", "gpu-unusable", "gpu-not-targeted", "execution-denied"]


class Check(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    status: Status
    detail: str
    fix: str | None = None
    code: CheckCode | None = None


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """`ok` means that no check failed. Only `ran_on_gpu` means that a kernel ran and returned the expected result."""

    ok: bool
    ran_on_gpu: bool
    checks: tuple[Check, ...]


def has_no_failures(checks: Iterable[Check]) -> bool:
    return all(check.status != "failed" for check in checks)
