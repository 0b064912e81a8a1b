"""Translates an imported manifest to a recipe draft."""

import re
from pathlib import Path

from provision.importers.conda_files import is_conda_list, read_conda_list, read_environment
from provision.importers.draft import RecipeDraft
from provision.importers.indexes import translate_indexes
from provision.importers.manifest import ImportedManifest, PipEntry
from provision.importers.names import is_compiled
from provision.importers.pip_files import parse_entry, read_requirements
from provision.importers.pixi import read_pixi_file
from provision.importers.pyproject import read_pyproject
from provision.importers.stack import Pins
from provision.importers.translate_conda import translate_conda
from provision.importers.translate_pip import translate_pip
from provision.pypi.project import read_project
from provision.utils.errors import InputError

_FORMATS = "name the repository's directory, an `environment.yml`, a `requirements.txt` or a `pyproject.toml`"


def read_manifest(path: Path) -> ImportedManifest:
    manifest = ImportedManifest()
    read_into_manifest(path, manifest)
    if not (manifest.conda or manifest.pip):
        raise InputError(f"`{path}` lists no packages", _FORMATS)
    return manifest


def read_into_manifest(path: Path, manifest: ImportedManifest) -> None:
    text = manifest.read(path)
    if path.name in ("setup.py", "setup.cfg"):
        for requirement in read_project(path.parent).requires:
            manifest.count(str(path))
            manifest.pip.append(parse_entry(requirement, str(path), path.parent))
        manifest.pip.append(PipEntry(text="the project itself", path=path.parent, editable=True))
        return
    if path.suffix.lower() in (".py", ".cfg", ".sh", ".md", ".json", ".lock", ".ipynb"):
        raise InputError(f"`{path}` is not in a format that can be imported", _FORMATS)
    try:
        if path.name.lower() == "pixi.toml":
            read_pixi_file(path, manifest)
        elif path.suffix.lower() == ".toml":
            read_pyproject(path, manifest)
        elif path.suffix.lower() in (".yml", ".yaml") or re.search(r"^dependencies:", text, re.MULTILINE):
            read_environment(path, manifest)
        elif is_conda_list(text):
            read_conda_list(path, manifest)
        else:
            read_requirements(path, manifest)
    except ValueError as error:  # a URL or a path that cannot be one
        raise InputError(f"{path}: {error}", "fix that entry") from None


def translate_manifest(manifest: ImportedManifest, platform: str, pins: Pins, draft: RecipeDraft) -> bool:
    """Fills `draft`, except for its stack, and `pins`. Returns whether all wheels come from PyPI."""
    for entry, reason in manifest.ignored:
        draft.add_note("dropped", entry, reason)
    for override in manifest.overrides:
        draft.add_dependency("overrides", override)
    from_conda = translate_conda(manifest, pins, draft)
    wheels = translate_pip([*from_conda, *manifest.pip], platform, pins, draft)
    for moved in from_conda:
        if not is_compiled(moved.name or ""):
            draft.add_note("moved", moved.text, "to `pypi`, so that it uses the stack's own torch")
    for name, settings in manifest.build_settings.items():
        if name in draft.extensions:
            draft.extensions[name] |= settings
        else:
            draft.add_note("dropped", f"the build settings of {name}", "it is not under `[extensions]`")
    for name in draft.extensions:
        drop_wheel(name, draft)
    return translate_indexes(manifest.indexes, wheels, pins, draft)


def drop_wheel(name: str, draft: RecipeDraft) -> list[str]:
    """Remove the requirements on `name` from `pypi`, and return them."""
    listed = draft.dependencies.get("pypi", [])
    matching = [entry for entry in listed if re.match(rf"{re.escape(name)}(?![\w.-])", entry)]
    listed[:] = [entry for entry in listed if entry not in matching]
    return matching
