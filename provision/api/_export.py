"""A recipe's lock in the formats of other tools."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from provision.api._current_lock import ensure_lock
from provision.api._output import check_output, select_platform
from provision.exporters.conda import render_conda_lock, render_explicit
from provision.exporters.context import ExportContext
from provision.exporters.dockerfile import render_dockerfile
from provision.exporters.pylock import render_pylock
from provision.recipe.find import find_recipe
from provision.recipe.parse import parse_gpus
from provision.utils.errors import InputError, suggest_name
from provision.utils.events import Listener, Notice, ignore_event
from provision.utils.files import MIB, compute_digest, write_atomically

_HEADER = "# Written by `provision export`."


class _Format(msgspec.Struct, frozen=True):
    write: Callable[[ExportContext], tuple[str, list[str]]]
    is_single_platform: bool = False
    file_names: str = ".*"
    naming_warning: str = ""


FORMATS = {
    "conda-lock": _Format(
        render_conda_lock,
        file_names=r".*-lock\.ya?ml",
        naming_warning="micromamba takes it for an empty environment unless its name ends in `-lock.yml`",
    ),
    "explicit": _Format(render_explicit, is_single_platform=True),
    "pylock": _Format(
        render_pylock,
        file_names=r"pylock\.([^.]+\.)?toml",
        naming_warning="pip and uv read it only under the name `pylock.toml` or `pylock.NAME.toml`",
    ),
    "dockerfile": _Format(render_dockerfile, is_single_platform=True),
}


class Exported(msgspec.Struct, frozen=True, kw_only=True):
    """`not_carried` lists the parts of the environment that the format cannot represent."""

    ok: bool = True
    format: str
    path: str | None
    platforms: tuple[str, ...]
    not_carried: tuple[str, ...]
    text: str


def export(
    recipe: str | Path | None = None,
    *,
    format: str,
    output: str | Path | None = None,
    platform: str | None = None,
    gpus: Sequence[str] = (),
    locked: bool = False,
    environment: str | None = None,
    listener: Listener = ignore_event,
) -> Exported:
    """Lock if needed, and write the lock to `output` in another tool's format, with URLs and no credential."""
    if format not in FORMATS:
        raise InputError(f"`{format}` is not a format that can be exported", suggest_name(format, list(FORMATS)))
    if gpus and format != "dockerfile":
        raise InputError(f"`{format}` does not support `--gpu`", "leave it out")
    export_format, loaded_recipe, architectures = FORMATS[format], find_recipe(recipe, environment), parse_gpus(gpus)
    if output:
        check_output(Path(output), "export", _is_export)
    lock = ensure_lock(loaded_recipe, listener, locked=locked)
    platforms = (
        (select_platform(lock, platform),) if platform or export_format.is_single_platform else tuple(lock.platforms)
    )
    body, missing = export_format.write(ExportContext(loaded_recipe, lock, platforms, architectures, listener))
    if not platform and (others := [name for name in lock.platforms if name not in platforms]):
        missing.append(f"the lock's other platforms, {', '.join(others)}: export each with `--platform`")
    text = "\n".join([f"{_HEADER} It does not carry:", *(f"#   {omission}" for omission in missing), body])
    text += _format_checksum_line(text)
    if output:
        write_atomically(Path(output), text)
        if not re.fullmatch(export_format.file_names, Path(output).name):
            listener(Notice(text=f"warning: {export_format.naming_warning}"))
    path = str(output) if output else None
    return Exported(format=format, path=path, platforms=platforms, not_carried=tuple(missing), text=text)


def _format_checksum_line(text: str) -> str:
    return f"# Checksum of the lines above: {compute_digest(text)[:16]}\n"


def _is_export(path: Path) -> bool:
    """Whether `path` is an unmodified export."""
    text = path.read_text("utf-8", errors="replace") if path.stat().st_size < 64 * MIB else ""
    body = text.removesuffix("\n").rpartition("\n")[0] + "\n"
    return text.startswith(_HEADER) and text == body + _format_checksum_line(body)
