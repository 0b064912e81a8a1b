"""Adapts the draft of an old repository to the target GPU: its stack, its cutoff date and its pins."""

import re
from collections.abc import Callable
from datetime import date, timedelta

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from provision.compat import rules
from provision.compat.plan import create_plan
from provision.compat.request import StackRequest
from provision.compat.selection import select_stack
from provision.compat.stack import Stack
from provision.compat.upgrade import find_oldest_working_stack, find_torch_by_date
from provision.importers.draft import RecipeDraft
from provision.importers.names import load_name_rules
from provision.pypi.indexes import Indexes
from provision.pypi.urls import find_oldest_wheel_version, has_wheel
from provision.pypi.uv import get_target_arguments
from provision.resolve.prebuilt import PrebuiltFinder, find_publisher
from provision.utils.errors import ResourceError
from provision.utils.threads import open_thread_pool
from provision.utils.versions import get_release_series, is_range, matches_constraint, normalize_constraint

_MIN_AGE = timedelta(days=180)  # a younger repository is resolved against today's packages

RequestFactory = Callable[[], StackRequest]


def is_old(commit_date: str) -> bool:
    return date.today() - date.fromisoformat(commit_date) > _MIN_AGE


def pin_torch_by_date(draft: RecipeDraft, commit_date: str) -> None:
    constraint, plus, variant = draft.stack.get("torch", "0").partition("+")
    if is_range(constraint) and (series := find_torch_by_date(commit_date, constraint)):
        draft.set_stack_key("torch", series + plus + variant, f"the release at the last commit, {commit_date}")


def move_stack(draft: RecipeDraft, make_request: RequestFactory, fixed_keys: frozenset[str]) -> bool:
    """If the stack conflicts, replace it with the oldest that works. Return whether it was replaced."""
    request = make_request()
    if select_stack(request, only_working=True) or not (stack := find_oldest_working_stack(request, fixed_keys)):
        return False
    reason = create_plan([request]).conflicts[0].message
    if draft.stack.pop("compiler", None):
        draft.add_note("dropped", "compiler", "the newest that the toolkit accepts is selected")
    versions = {"python": stack.python, "cuda": stack.cuda, "torch": stack.torch and get_release_series(stack.torch)}
    for key, version in versions.items():
        is_open = key == "python" and matches_constraint(version or "0", draft.stack.get(key, "*"))
        if version and key not in fixed_keys and not is_open:
            draft.set_stack_key(key, version, f"the oldest stack that works, since {reason}")
    if draft.stack.get("python") != request.stack.python:
        _loosen_conda_pins(draft)
    return True


def _loosen_conda_pins(draft: RecipeDraft) -> None:
    """An old release usually has no build for the new Python, so each pin becomes a lower bound."""
    entries = draft.dependencies.get("conda", [])
    for index, entry in enumerate(entries):
        if pin := re.fullmatch(r"(\S+) (?:==)?([0-9][\w.]*?)(?:\.?\*)?(?: .*)?", entry):
            entries[index] = f"{pin[1]} >={pin[2]}"
            draft.add_note("changed", entry, f"to `{entries[index]}`, since the Python version changed")


def set_cutoff_date(draft: RecipeDraft, request: StackRequest, commit_date: str) -> None:
    """Resolve as of the last commit, or as of the release of the stack's torch if that is later."""
    stack = select_stack(request, only_working=True)
    if stack and stack.torch and (series := rules.load_torch_series().get(get_release_series(stack.torch))):
        cutoff = draft.dependencies["exclude-newer"] = max(commit_date, max(series.dates.values()))
        reason = "the last commit" if cutoff == commit_date else f"the release of torch {stack.torch}"
        draft.comments["exclude-newer"] = f"the date of {reason}"
        draft.add_note("changed", "packages without a version", f"resolved as of {cutoff}, the date of {reason}")


def move_pins(draft: RecipeDraft, request: StackRequest) -> None:
    """Raise each exact pin that has no wheel for the stack's Python to the oldest release that has one."""
    if not (stack := select_stack(request, only_working=True)):
        return
    target, indexes = get_target_arguments(request.platform, stack.python or "", stack.sysroot), Indexes({})
    entries = draft.dependencies.get("pypi", [])

    def find_replacement(text: str) -> str | None:
        requirement = Requirement(text)
        pinned = next((clause.version for clause in requirement.specifier if clause.operator == "=="), None)
        if not pinned or requirement.marker or has_wheel(f"{requirement.name}=={pinned}", target, indexes):
            return None
        older_targets = (
            get_target_arguments(request.platform, python, stack.sysroot)
            for python in rules.load_parts()["python"].versions
        )
        if not any(has_wheel(f"{requirement.name}=={pinned}", older, indexes) for older in older_targets):
            return None  # it has only an sdist, which is built
        version = find_oldest_wheel_version(f"{requirement.name}>={pinned.removesuffix('.*')}", target, indexes)
        requirement.specifier = SpecifierSet(f"=={version}") if version else requirement.specifier
        return str(requirement) if version else None

    with open_thread_pool(8) as workers:
        replacements = [future.result() for future in [workers.submit(find_replacement, entry) for entry in entries]]
    for index, replacement in enumerate(replacements):
        if replacement:
            draft.add_note(
                "changed", entries[index], f"to `{replacement}`, the oldest with a wheel for Python {stack.python}"
            )
            entries[index] = replacement


def move_pages(draft: RecipeDraft, stack: Stack) -> None:
    """Rewrite the torch and CUDA versions in each `find-links` URL to those of `stack`."""
    pages, series = draft.dependencies.get("find-links", []), get_release_series(stack.torch or "0")
    for index, page in enumerate(pages if stack.torch else ()):
        moved = re.sub(
            r"(torch-?)(\d+\.\d+)(\.\d+)?",
            lambda match: match[0] if match[2] == series else match[1] + series + ".0" * bool(match[3]),
            re.sub(r"(?:(?<=[/+_-])|(?<=%2B))cu1\d\d\b", stack.torch_variant or "", page),
        )
        if "://" in page and moved != page:
            pages[index] = moved
            draft.add_note("changed", page, f"to `{moved}`, the page for this stack")


def select_prebuilt_wheels(draft: RecipeDraft, stack: Stack) -> None:
    """Set `prebuilt` for each release under `[extensions]` whose maker has a wheel for `stack`."""
    for name, source in draft.extensions.items():
        repository = load_name_rules().repository.get(name)
        is_release = source.keys() == {"version"} or (repository and source.get("git") == repository.git)
        if not (is_release and find_publisher(name)):
            continue
        version = source.get("version") or source.get("rev", "*").removeprefix("v")
        try:
            specifier = normalize_constraint(version) if re.fullmatch(r"[\d.]+|.*[*<>=].*", version) else f"=={version}"
            link = PrebuiltFinder(name, specifier).find_link(stack)
            reason = "its maker has no wheel for this stack"
        except (ResourceError, InvalidRequirement):
            link, reason = None, "its maker's wheels could not be looked up"
        if link:
            draft.extensions[name] = {"version": version, "prebuilt": True}
        draft.add_note("changed", name, "installed from its maker's wheel" if link else f"built from source: {reason}")
