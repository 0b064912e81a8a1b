"""Moves a pinned stack that cannot work on the target machine to the oldest one that can."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from provision.compat import properties, rules
from provision.compat.request import StackRequest
from provision.compat.selection import rank_stack, select_stack
from provision.compat.stack import Stack
from provision.utils.versions import (
    get_release_series,
    is_range,
    matches_constraint,
    normalize_constraint,
    parse_version,
)


def find_oldest_working_stack(request: StackRequest, fixed_keys: frozenset[str] = frozenset()) -> Stack | None:
    """The oldest known-good stack that is no older than the request's pins, preferring a torch on PyPI.

    `fixed_keys` may contain `torch` and `cuda`, whose requested versions then stay.
    """
    fallback = None
    for candidate in _generate_candidates(request, fixed_keys):
        if not (stack := select_stack(candidate, only_working=True)) or rank_stack(stack)[1]:
            continue
        if not stack.torch or properties.get_torch_index_name(stack) == properties.PYPI:
            return stack
        fallback = fallback or stack
    return fallback


def find_torch_by_date(date: str, constraint: str) -> str | None:
    """The torch series that was current on `date`, or the oldest later one that satisfies `constraint`."""
    allowed = {
        name: series
        for name, series in rules.load_torch_series().items()
        if any(matches_constraint(release, constraint) for release in series.releases)
    }
    released = [name for name, series in allowed.items() if min(series.dates.values()) <= date]
    return released[-1] if released else next(iter(allowed), None)


def limit_torch_by_date(request: StackRequest, date: str) -> StackRequest:
    """Restrict the request to the torch releases that were uploaded by `date`, if it allows any of them."""
    constraint = request.stack.torch
    dates = {release: day for series in rules.load_torch_series().values() for release, day in series.dates.items()}
    allowed = [
        release for release, day in dates.items() if day <= date and matches_constraint(release, constraint or "0")
    ]
    if not (constraint and allowed):
        return request
    bounds = filter(None, (normalize_constraint(constraint), f"<={max(allowed, key=parse_version)}"))
    return replace(request, stack=replace(request.stack, torch=",".join(bounds)))


def _generate_candidates(request: StackRequest, fixed_keys: frozenset[str]) -> Iterator[StackRequest]:
    pinned = request.stack
    base = replace(pinned, compiler=None, cuda=pinned.cuda if "cuda" in fixed_keys else None)
    if pinned.torch and "torch" not in fixed_keys:
        series = _filter_not_older(list(rules.load_torch_series()), pinned.torch)
        specs = [replace(base, torch=name, torch_variant=None) for name in series]
    elif pinned.torch or "cuda" in fixed_keys:
        specs = [base]
    else:
        specs = [replace(base, cuda=name) for name in _filter_not_older(list(rules.load_toolkits()), pinned.cuda)]
    is_exact = pinned.python and not is_range(pinned.python)
    pythons = _filter_not_older(list(rules.load_parts()["python"].versions), pinned.python)
    constraints: Sequence[str | None] = pythons if is_exact else (pinned.python, None)
    for spec in specs:
        yield from (replace(request, stack=replace(spec, python=python)) for python in constraints)


def _filter_not_older(versions: list[str], constraint: str | None) -> list[str]:
    """The series among `versions` from the oldest that `constraint` allows, in ascending order."""
    ordered = sorted(versions, key=parse_version)
    if constraint and not is_range(constraint):
        return [name for name in ordered if parse_version(name) >= parse_version(get_release_series(constraint))]
    first = next((index for index, name in enumerate(ordered) if matches_constraint(name, constraint or "*")), 0)
    return ordered[first:]
