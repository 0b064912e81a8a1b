"""Resolves a draft to find the Python version that its pins have wheels for, and the sdist-only packages."""

import re
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace
from packaging.requirements import Requirement

from provision.compat import properties, rules
from provision.compat.plan import select_compatible_stack
from provision.compat.projects import NEWEST_VERSION
from provision.compat.request import StackRequest
from provision.compat.selection import select_stack
from provision.compat.stack import Stack
from provision.importers.draft import RecipeDraft
from provision.importers.pip_files import is_project
from provision.importers.translate import drop_wheel
from provision.importers.translate_pip import format_extension_version
from provision.pypi.indexes import Indexes
from provision.pypi.project import read_project
from provision.pypi.solve import SourceOnlyError
from provision.pypi.source_dependencies import SdistsRequiredError
from provision.pypi.urls import has_wheel
from provision.pypi.uv import get_target_arguments
from provision.recipe.find import DEFAULT_RECIPE
from provision.recipe.model import Extension, PlatformSpec, Recipe
from provision.resolve.extensions import PinOptions, get_provided_versions, get_wheel_requirements, pin_extensions
from provision.resolve.wheels import exempt_torch_dependencies, make_wheel_request, resolve_wheels
from provision.utils.errors import ProvisionError, RefusedError
from provision.utils.events import Listener, ignore_event, report_step
from provision.utils.threads import open_thread_pool
from provision.utils.versions import is_range, matches_constraint, parse_version

_MOST_SDISTS = 20


class _TrialResult(msgspec.Struct, frozen=True, kw_only=True):
    """`sdists` are the packages without a wheel, each with a version that fits. `torch` is the one that was solved."""

    stack: Stack
    sdists: dict[str, str]
    torch: str | None = None
    refusal: str | None = None


def run_trial_resolution(draft: RecipeDraft, request: Callable[[], StackRequest], listener: Listener) -> None:
    """Modify `draft` until its wheels resolve. A remaining failure becomes a note."""
    if not (draft.dependencies.get("pypi") or draft.extensions) or not select_stack(request(), only_working=True):
        return
    try:
        with report_step(listener, "Asking the index for wheels"):
            outcome = _resolve_on_best_python(draft, request())
            while _apply_torch(outcome, draft):  # from none to any, and from any to one
                outcome = _resolve_on_best_python(draft, request())
            _apply_python(outcome, draft, request())
            if not outcome.refusal:
                _apply_sdists(outcome, draft)
            if outcome.refusal or draft.extensions:
                outcome = _resolve_with_sources(draft, request())
                if not outcome.refusal:
                    _apply_sdists(outcome, draft)
            refusal = outcome.refusal
    except ProvisionError as error:
        refusal = error.message
    if refusal:
        draft.add_note("check", "the wheels", " ".join(refusal.split()))


class _PythonSearch:
    """Selects an older Python if that avoids a source build; otherwise the package becomes an extension."""

    def __init__(
        self, platform_spec: PlatformSpec, provided: dict[str, str], extra: tuple[str, ...] | None = None
    ) -> None:
        """With `extra`, the requirements of the extensions, sdist-only dependencies are accepted as `lock` does."""
        self._platform_spec, self._extra = platform_spec, extra
        self._provided = {extension.name: NEWEST_VERSION for extension in platform_spec.extensions} | provided
        self._hopeless: set[Stack] = set()

    def find_solution(self, stacks: list[Stack], sdists: dict[str, str]) -> _TrialResult:
        """`stacks` differ in their Python, the newest first."""
        stack = stacks[0]
        try:
            return _TrialResult(stack=stack, sdists=sdists, torch=self._solve(stack, sdists))
        except RefusedError as error:
            blocked, refusal = error.package_name if isinstance(error, SourceOnlyError) else None, error.message
        older = [stack for stack in stacks[1:] if stack not in self._hopeless]
        if blocked and blocked not in sdists and len(sdists) < _MOST_SDISTS:
            name, number = blocked, _extract_newest_version(blocked, refusal)
            served = self._filter_stacks_with_wheel(name, number, [stack, *older])
            # If it has a wheel, uv named it only after backtracking to its oldest releases for another reason.
            if stack not in served:
                if served and not (outcome := self.find_solution(served, sdists)).refusal:
                    return outcome
                return self.find_solution(stacks, sdists | {name: number})
        self._hopeless.add(stack)
        if older and not (outcome := self.find_solution(older, sdists)).refusal:
            return outcome
        return _TrialResult(stack=stack, sdists=sdists, refusal=refusal)

    def _filter_stacks_with_wheel(self, name: str, number: str, stacks: list[Stack]) -> list[Stack]:
        listed = [
            requirement.specifier
            for requirement in map(Requirement, self._platform_spec.pypi)
            if requirement.name == name
        ]
        requirement = name + (",".join(map(str, filter(None, listed))) if listed else _format_exact_version(number))
        targets = [get_target_arguments(stack.platform or "", stack.python or "", stack.sysroot) for stack in stacks]
        with open_thread_pool(len(stacks)) as workers:
            futures = [workers.submit(has_wheel, requirement, target, Indexes({})) for target in targets]
            return [stack for stack, answer in zip(stacks, futures, strict=True) if answer.result()]

    def _solve(self, stack: Stack, sdists: dict[str, str]) -> str | None:
        """The torch of the solution, if it was left to the solver."""
        request = make_wheel_request(replace(stack, torch_on_pypi=True), self._platform_spec, self._extra or ())
        request = replace(request, toolkit_constraints=())  # the torch of PyPI stands for any variant
        request = exempt_torch_dependencies(request, Indexes({}))
        provided, torch_constraint = self._provided | sdists, self._platform_spec.stack.torch
        if torch_constraint and is_range(torch_constraint):  # another package may need an older one
            bounds = f"torch<={stack.torch}" + ("" if torch_constraint == "*" else f",{torch_constraint}")
            request = replace(request, requirements=(bounds, *request.requirements[1:]), constraints=())
        elif stack.torch:  # the variant is irrelevant here, so its index is not queried
            provided |= {"torch": stack.torch} | properties.get_torch_family_versions(stack)
        request = replace(request, provided=provided, binary_only=None if self._extra is None else frozenset())
        try:
            wheels = resolve_wheels(request, Indexes({}))
        except SdistsRequiredError:
            return None
        return next((parse_version(wheel.version).public for wheel in wheels if wheel.name == "torch"), None)


def _resolve_on_best_python(draft: RecipeDraft, request: StackRequest) -> _TrialResult:
    first, pythons = select_compatible_stack(request), rules.load_parts()["python"]
    older = [
        select_stack(replace(request, stack=replace(request.stack, python=python)), only_working=True)
        for python in reversed(pythons.versions)
        if parse_version(python) < parse_version(first.python or "0")
        and python not in pythons.unverified
        and matches_constraint(python, request.stack.python or "*")
    ]
    return _PythonSearch(draft.build_recipe(DEFAULT_RECIPE).get_platform_spec(request.platform), {}).find_solution(
        [first, *filter(None, older)], {}
    )


def _resolve_with_sources(draft: RecipeDraft, request: StackRequest) -> _TrialResult:
    """Repositories are not cloned for this, so what they require is left to `lock`."""
    stack, platform_spec = (
        select_compatible_stack(request),
        draft.build_recipe(DEFAULT_RECIPE).get_platform_spec(request.platform),
    )
    in_git = {extension.name for extension in platform_spec.extensions if extension.git}
    readable = replace(
        platform_spec,
        extensions=tuple(extension for extension in platform_spec.extensions if _is_readable(extension, in_git)),
    )
    recipe = Recipe(path=DEFAULT_RECIPE, linux=readable, windows=readable)
    pinned = pin_extensions(PinOptions(recipe=recipe, stack=stack), ignore_event)
    return _PythonSearch(
        platform_spec, get_provided_versions(pinned), get_wheel_requirements(pinned, platform_spec.conda)
    ).find_solution([stack], {})


def _is_readable(extension: Extension, in_git: set[str]) -> bool:
    if not extension.path:
        return not extension.git
    directory = Path(extension.path)
    return is_project(directory) and not in_git & {
        Requirement(require).name for require in read_project(directory).requires
    }


def _format_exact_version(number: str) -> str:
    return "" if number == NEWEST_VERSION else f"=={number}"


def _extract_newest_version(name: str, explanation: str) -> str:
    """uv names the releases that it would have taken, had they had a wheel."""
    without_wheels = explanation.partition("no usable wheels")[0]
    matches = re.findall(
        rf"(?<![\w-]){re.escape(name)}(?:>=?[\w.]+,)?[<=]=([0-9][\w.!]*\w|[0-9])(?![\w.]*\*)", without_wheels
    )
    return max(matches, key=parse_version, default=NEWEST_VERSION)


def _apply_torch(outcome: _TrialResult, draft: RecipeDraft) -> bool:
    """Whether the stack has changed."""
    if not is_range(draft.stack.get("torch", "*")):
        return False
    if not outcome.torch or (
        outcome.stack.torch and parse_version(outcome.torch) == parse_version(outcome.stack.torch)
    ):
        return False
    if outcome.stack.torch:
        before = draft.stack["torch"]
        draft.stack["torch"] = outcome.torch + "".join(before.partition("+")[1:])
        draft.add_note(
            "changed", f'torch = "{before}"', f"to `{outcome.torch}`, the newest that the other packages allow"
        )
    else:
        draft.stack["torch"] = "*"
        draft.add_note("changed", "torch", "added to `[stack]`, since other packages need it")
    return True


def _apply_python(outcome: _TrialResult, draft: RecipeDraft, request: StackRequest) -> None:
    default_stack = select_stack(request, only_working=True)
    if default_stack and default_stack.python != outcome.stack.python:
        before = f'python = "{draft.stack["python"]}"' if "python" in draft.stack else "python"
        draft.stack["python"] = outcome.stack.python
        draft.add_note(
            "changed", before, f"set to {outcome.stack.python}, the newest that the packages have wheels for"
        )


def _apply_sdists(outcome: _TrialResult, draft: RecipeDraft) -> None:
    for name, number in outcome.sdists.items():
        listed = [Requirement(listed_requirement) for listed_requirement in drop_wheel(name, draft)]
        specifier = ",".join(
            str(listed_requirement.specifier) for listed_requirement in listed if listed_requirement.specifier
        )
        source = draft.extensions[name] = {
            "version": format_extension_version(specifier if listed else _format_exact_version(number))
        }
        detail = f"to `[extensions]`: it has no wheel for Python {outcome.stack.python}"
        draft.add_note(
            "moved", str(listed[0]) if listed else f"{name} {source['version']}, which another needs", detail
        )
        if any(listed_requirement.extras for listed_requirement in listed):
            draft.add_note("check", str(listed[0]), "its extras are left out: name what they need under `pypi`")
