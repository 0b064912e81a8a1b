"""`provision build --wheel DIR --all-environments`: one portable wheel for each named environment."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from provision.api._build import build_checkout, find_checkout
from provision.api._create import create
from provision.build.portable import DEFAULT_GLIBC
from provision.recipe.find import find_recipe
from provision.utils.errors import InputError, ProvisionError, RefusedError
from provision.utils.events import Listener, Notice, ignore_event


class MatrixCell(msgspec.Struct, frozen=True, kw_only=True):
    """Either `wheel`, or `error` and its `hint`."""

    environment: str
    wheel: str | None = None
    error: str | None = None
    hint: str | None = None


class BuildMatrix(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    cells: tuple[MatrixCell, ...]


def build_all_environments(
    path: str | Path = ".",
    *,
    wheel_dir: str | Path,
    env: Mapping[str, str] | None = None,
    force: bool = False,
    listener: Listener = ignore_event,
) -> BuildMatrix:
    """Create each named environment and build a wheel in it. A failed cell is a result, and the others continue."""
    recipe, cells = find_recipe(None), list[MatrixCell]()
    if not recipe.environment_names:
        raise InputError(f"`{recipe.path}` has no named environment", "add tables such as `[environments.old.stack]`")
    for name in recipe.environment_names:
        listener(Notice(text=f"environment {name}"))
        try:
            created = create(environment=name, verify=False, listener=listener)
            existing = {Path(cell.wheel).name: cell.environment for cell in cells if cell.wheel}

            def check_name(file_name: str, existing: Mapping[str, str] = existing) -> None:
                if file_name in existing:
                    message = f"it would overwrite `{file_name}` of the environment `{existing[file_name]}`"
                    raise RefusedError(message, "give each environment another Python, CUDA or torch")

            result = build_checkout(
                find_checkout(path),
                created.prefix,
                wheel_dir=wheel_dir,
                env=env,
                force=force,
                default_glibc=DEFAULT_GLIBC,
                check_name=check_name,
                listener=listener,
            )
            cells.append(MatrixCell(environment=name, wheel=result.wheel))
        except ProvisionError as error:
            cells.append(MatrixCell(environment=name, error=error.message, hint=error.hint))
    return BuildMatrix(ok=not any(cell.error for cell in cells), cells=tuple(cells))
