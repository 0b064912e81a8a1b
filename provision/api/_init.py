"""Writing a first recipe, for this machine or from a project's own files."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from provision.api._targets import get_machine_assumptions
from provision.compat import fixes
from provision.compat.plan import Plan, create_plan, select_compatible_stack
from provision.compat.request import Assumptions, StackRequest, make_stack_request
from provision.compat.selection import select_stack
from provision.host.machine import Machine, detect_machine
from provision.importers import modernize
from provision.importers.draft import Note, RecipeDraft
from provision.importers.manifest import ImportedManifest
from provision.importers.names import load_name_rules
from provision.importers.pip_files import read_line
from provision.importers.repository import Repository, apply_version_hints, read_repository
from provision.importers.stack import Pins, resolve_pins
from provision.importers.translate import read_manifest, translate_manifest
from provision.recipe import values
from provision.recipe.find import DEFAULT_RECIPE
from provision.recipe.parse import CUDA_LIBRARIES, parse_gpus
from provision.utils.errors import InputError
from provision.utils.events import Listener, ignore_event
from provision.utils.platforms import PLATFORMS
from provision.utils.versions import get_major_version, get_release_series, is_range


class Initialized(msgspec.Struct, frozen=True, kw_only=True):
    """`notes` describe how each imported entry was translated; `plan` is the recipe's plan for this machine."""

    ok: bool = True
    path: str
    notes: tuple[Note, ...]
    plan: Plan


def init(
    source: str | Path | None = None,
    *,
    torch: str | None = None,
    cuda: str | None = None,
    packages: Sequence[str] = (),
    gpus: Sequence[str] = (),
    keep_pins: bool = False,
    offline: bool = False,
    listener: Listener = ignore_event,
) -> Initialized:
    """Write `./provision.toml` from `source`, a dependency file or a repository's directory.

    `torch` may be `none`; `torch` and `cuda` override the versions in `source`. Unless `keep_pins`, a stack that
    cannot work on `gpus`, by default this machine's, is replaced by the oldest one that can.
    """
    _check_recipe_absent()
    machine = detect_machine()
    platform = machine.platform if machine.platform in PLATFORMS else "linux-64"
    repository = read_repository(Path(source)) if source and Path(source).is_dir() else None
    manifest = repository.manifest if repository else read_manifest(Path(source)) if source else ImportedManifest()
    pins, draft = Pins(), RecipeDraft(target={"platforms": [platform]})
    for package in packages:
        if package.lower() in CUDA_LIBRARIES:
            pins.libraries.append(package.lower())
        else:
            read_line(package, "`--with`", manifest, (DEFAULT_RECIPE,))
    all_from_pypi = translate_manifest(manifest, platform, pins, draft)
    if repository:
        _apply_repository(repository, Path(source or ""), pins, draft)
    resolve_pins(pins, draft)
    _apply_options(draft, torch or (None if source or "torch" in draft.stack else "*"), cuda)
    old_date = repository.date if repository and repository.date and modernize.is_old(repository.date) else None
    if old_date and not torch:
        modernize.pin_torch_by_date(draft, old_date)
    if source:
        _fix_toolchain(draft, _make_request(draft, Machine(platform=platform)), has_overrides=bool(torch or cuda))
    assumptions = get_machine_assumptions(machine, parse_gpus(gpus))
    if gpus or platform == machine.platform:
        draft.target |= {"gpus": list(assumptions.gpus), "driver": assumptions.driver}
    make_request = partial(_make_request, draft, machine)
    fixed_keys = frozenset(key for key, value in (("torch", torch), ("cuda", cuda)) if value)
    was_moved = bool(source) and not keep_pins and modernize.move_stack(draft, make_request, fixed_keys)
    if old_date:
        modernize.set_cutoff_date(draft, make_request(), old_date)
    # No URL of the imported file is contacted before the user has read the recipe.
    if (source or packages) and all_from_pypi and not offline:
        from provision.importers.trial_resolution import run_trial_resolution

        if was_moved and "python" in draft.stack:
            modernize.move_pins(draft, make_request())
        run_trial_resolution(draft, make_request, listener)
    elif source and not offline:
        draft.add_note("check", "the wheels", "not resolved yet, since they use another index: run `provision lock`")
    if not source:
        _record_selected_stack(draft, _make_request(draft, machine))
    if stack := select_stack(make_request(), only_working=True):
        modernize.move_pages(draft, stack)
        if not offline:
            modernize.select_prebuilt_wheels(draft, stack)
    plan = create_plan([make_request()])
    _check_recipe_absent()
    with DEFAULT_RECIPE.open("x", encoding="utf-8", newline="\n") as file:
        file.write(draft.render_text())
    return Initialized(path=str(DEFAULT_RECIPE), notes=tuple(dict.fromkeys(draft.notes)), plan=plan)


def _apply_repository(repository: Repository, root: Path, pins: Pins, draft: RecipeDraft) -> None:
    apply_version_hints(repository, pins)
    listed = [entry for key in ("pypi", "conda") for entry in draft.dependencies.get(key, ())]
    for module, name in load_name_rules().unlisted_imports.items():
        # Several distributions provide `cv2`, and each has `opencv` in its name.
        pattern = rf"(.*::)?(py-)?{name.partition('-')[0]}\b"
        if module in repository.imported_modules and not any(re.match(pattern, entry) for entry in listed):
            draft.add_dependency("pypi", name)
            draft.add_note("changed", f"`import {module}`", f"`{name}` is added to `pypi`")
    for path in repository.empty_submodules:
        draft.add_note(
            "check", path, "this submodule is not checked out: run `git submodule update --init --recursive`"
        )
    if root.resolve() == Path.cwd().resolve():
        draft.verify["imports"] = sorted(set(repository.modules))


def _check_recipe_absent() -> None:
    if os.path.lexists(DEFAULT_RECIPE):
        raise InputError(f"`{DEFAULT_RECIPE}` exists already", "edit it, or move it away and run `init` again")


def _apply_options(draft: RecipeDraft, torch: str | None, cuda: str | None) -> None:
    if cuda and not torch and "+" in draft.stack.get("torch", ""):
        torch = draft.stack["torch"].partition("+")[0]
    if torch and "+" in torch and not cuda:
        draft.stack.pop("cuda", None)
    for key, option_value, read in (
        ("torch", torch, values.parse_torch),
        ("cuda", cuda, values.parse_version_constraint),
    ):
        if not option_value:
            continue
        if (before := draft.stack.pop(key, option_value)) != option_value:
            draft.add_note("changed", f'{key} = "{before}"', f"to `{option_value}`, as the command line asks")
        if (key, option_value.lower()) != ("torch", "none"):
            try:
                read(option_value)
            except values.InvalidValueError as bad:
                raise InputError(f"`--{key}`: {bad.problem}", bad.hint) from None
            draft.stack[key] = option_value.strip()


def _make_request(draft: RecipeDraft, machine: Machine) -> StackRequest:
    platform = draft.target["platforms"][0]
    return make_stack_request(
        platform,
        draft.build_recipe(DEFAULT_RECIPE).get_platform_spec(platform),
        Assumptions(glibc=get_machine_assumptions(machine).glibc),
    )


def _fix_toolchain(draft: RecipeDraft, request: StackRequest, *, has_overrides: bool) -> None:
    """Replace a compiler or toolkit that conflicts on every machine with the nearest compatible one."""
    if has_overrides or select_stack(request, only_working=True):
        return
    old = request.stack
    for fix in fixes.find_fixes(request):
        new = fix.request.stack
        if fix.request != replace(request, stack=replace(old, compiler=new.compiler, cuda=new.cuda)):
            continue
        if (
            old.cuda
            and new.cuda
            and not is_range(old.cuda)
            and get_major_version(old.cuda) != get_major_version(new.cuda)
        ):
            continue
        reason = create_plan([request]).conflicts[0].message
        for key, value in fix.changes.items():
            before = f'{key} = "{draft.stack[key]}"' if key in draft.stack else key
            draft.add_note("changed", before, f"to `{value}`: {reason}")
            draft.stack[key] = value
        return


def _record_selected_stack(draft: RecipeDraft, request: StackRequest) -> None:
    """Write the selected versions into the draft. A conflicting request raises an error before any file is written."""
    stack = select_compatible_stack(request)
    selected_versions = {
        "python": stack.python,
        "cuda": stack.cuda,
        "torch": stack.torch and get_release_series(stack.torch),
    }
    draft.stack |= {
        key: value for key, value in selected_versions.items() if value and draft.stack.get(key, "*") == "*"
    }
