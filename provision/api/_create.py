"""`create`: from a recipe to a verified environment. With nothing to do it reads only the stamp."""

from collections.abc import Sequence
from pathlib import Path

from provision.api._state import Created, Origin, read_state
from provision.api._sync import record_project, snapshot_inputs
from provision.api._up_to_date import find_current_result
from provision.environment.location import allocate_prefix
from provision.environment.model import DEFAULT_PREFIX
from provision.host.machine import detect_machine, detect_platform
from provision.recipe.find import DEFAULT_RECIPE, find_project_recipe, find_recipe
from provision.recipe.parse import parse_gpus
from provision.standalone.project import get_relative_prefix
from provision.utils.architectures import include_gpus
from provision.utils.errors import InputError
from provision.utils.events import Listener, Notice, ignore_event
from provision.utils.platforms import PLATFORMS


def create(
    recipe: str | Path | None = None,
    *,
    source: str | Path | None = None,
    prefix: str | Path | None = None,
    environment: str | None = None,
    gpus: Sequence[str] = (),
    locked: bool = False,
    offline: bool = False,
    verify: bool = True,
    listener: Listener = ignore_event,
) -> Created:
    """Lock if needed, install, build and verify. A failed check is a result; a conflict or failed build, an error.

    If `./provision.toml` does not exist, it is first written from `source`, as by `init`.
    """
    if source is not None and recipe is not None:
        raise InputError("`--from` takes no recipe: it writes `provision.toml`", "leave out one or the other")
    if source is not None and not DEFAULT_RECIPE.exists():
        from provision.api._init import init

        initialized = init(source, gpus=gpus, offline=offline, listener=listener)
        for note in initialized.notes:
            if note.action != "moved":
                listener(Notice(text=f"{note.action}: {note.entry}: {note.detail}"))
        listener(Notice(text=f"wrote {initialized.path}"))
    # An environment in the current directory takes precedence over the surrounding project.
    has_own_environment = not DEFAULT_RECIPE.exists() and not environment and DEFAULT_PREFIX.is_dir()
    project_recipe = None if recipe is not None or has_own_environment else find_project_recipe()
    relative_prefix = get_relative_prefix(environment)
    if environment:
        find_recipe(recipe, environment)  # before a prefix is allocated for a name that does not exist
    resolved_prefix = allocate_prefix(prefix or Path(project_recipe.parent if project_recipe else ".", relative_prefix))
    gpu_architectures, origin = parse_gpus(gpus), read_state(resolved_prefix, Origin)
    if origin and recipe is None and not (DEFAULT_RECIPE.exists() or (project_recipe and not prefix)):
        loaded_recipe = find_recipe(origin.recipe, environment or origin.environment)
    elif recipe is not None or project_recipe:
        loaded_recipe = find_recipe(
            recipe or project_recipe, environment or (origin.environment if origin and recipe is None else None)
        )
    else:
        from provision.api._recipes import find_recipe_or_default

        loaded_recipe = find_recipe_or_default(None, detect_machine(), gpu_architectures)
    recipe_gpus = loaded_recipe.get_platform_spec(detect_platform()).gpus if detect_platform() in PLATFORMS else ()
    gpu_architectures = (
        gpu_architectures or (origin.gpus if origin and origin.recipe_gpus == recipe_gpus else ()) or recipe_gpus
    )
    machine = detect_machine()
    if not gpus:
        gpu_architectures = include_gpus(gpu_architectures, machine.architectures)
    snapshot = snapshot_inputs(loaded_recipe)
    if not (locked and loaded_recipe.builtin) and (
        done := find_current_result(loaded_recipe, resolved_prefix, gpu_architectures, machine, verify, listener)
    ):
        record_project(resolved_prefix, loaded_recipe, snapshot)
        return done

    from provision.api._install import CreateOptions, install_environment
    from provision.api._machine_lock import ensure_machine_lock

    create_options = CreateOptions(
        recipe=loaded_recipe, prefix=resolved_prefix, gpus=gpu_architectures, offline=offline, verify=verify
    )
    created = install_environment(
        create_options, ensure_machine_lock(create_options, listener, locked=locked), listener
    )
    record_project(resolved_prefix, loaded_recipe, snapshot)
    return created
