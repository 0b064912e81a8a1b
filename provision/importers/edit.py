"""Adds packages to a recipe's TOML document and removes them, preserving its comments."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from packaging.utils import canonicalize_name

from provision.compat.stack import Stack
from provision.host.machine import detect_platform
from provision.importers.draft import RecipeDraft, convert_value
from provision.importers.manifest import ImportedManifest
from provision.importers.modernize import select_prebuilt_wheels
from provision.importers.pip_files import read_line
from provision.importers.stack import Pins, resolve_pins
from provision.importers.translate import translate_manifest
from provision.recipe import values
from provision.recipe.merge import SYSTEMS
from provision.recipe.model import Recipe
from provision.recipe.parse import CUDA_LIBRARIES
from provision.utils.errors import InputError, suggest_name

_LISTS = (("dependencies", "pypi"), ("dependencies", "conda"), ("stack", "cuda-libraries"))


def add_packages(
    document: tomlkit.TOMLDocument, recipe: Recipe, names: Sequence[str], stack: Stack | None, *, conda: bool
) -> list[str]:
    """Put each of `names` in the table where it belongs, replacing an entry of the same name. Describe the edits."""
    draft, tables, edits = _translate_names(names, recipe, conda=conda), _get_tables(document, recipe), []
    if stack and stack.torch:
        select_prebuilt_wheels(draft, stack)
    for table_name, key in _LISTS:
        for entry in getattr(draft, table_name).get(key, ()):
            if wheel := re.fullmatch(r"(\S+ @ )(?!\w+://)(.*\.whl)(.*)", entry):
                entry = wheel[1] + Path(os.path.relpath(wheel[2], recipe.path.parent)).as_posix() + wheel[3]
            _remove_entries(tables, _get_entry_name(entry), is_replacing=True)
            tables.setdefault(table_name, tomlkit.table()).setdefault(key, tomlkit.array()).append(entry)
            edits.append(f"added `{entry}` to `{key}`")
    for name, source in draft.extensions.items():
        if "path" in source:
            source["path"] = Path(os.path.relpath(source["path"], recipe.path.parent)).as_posix()
        earlier = tables.get("extensions", {}).get(name)
        settings = earlier.unwrap() if isinstance(earlier, dict) else {}  # type: ignore[attr-defined]
        if settings.keys() & {"env", "build-requires", "patches"}:
            source.pop("prebuilt", None)
        source |= {key: settings[key] for key in ("env", "requires", "build-requires", "patches") if key in settings}
        _remove_entries(tables, name, is_replacing=True)
        value = source["version"] if source.keys() == {"version"} else source
        tables.setdefault("extensions", tomlkit.table())[name] = convert_value(value)
        how = "as the maker's prebuilt wheel" if source.get("prebuilt") else "to be built from source"
        edits.append(f"added `{name}` to `[extensions]`, {how}")
    has_torch = recipe.get_platform_spec(detect_platform()).stack.torch
    if (torch := draft.stack.get("torch")) and (not has_torch or "torch" in map(_get_entry_name, names)):
        tables.setdefault("stack", tomlkit.table())["torch"] = torch
        edits.append(f'set `torch = "{torch}"` under `[stack]`')
    return edits


def remove_packages(document: tomlkit.TOMLDocument, recipe: Recipe, names: Sequence[str]) -> list[str]:
    tables = _get_tables(document, recipe)
    scopes = [tables, *(tables[system] for system in SYSTEMS if system in tables)]
    listed = [entry for scope in scopes for entry in _list_names(scope)]
    for name in dict.fromkeys(map(_get_entry_name, names)):
        if not sum(_remove_entries(scope, name) for scope in scopes):
            hint = suggest_name(name, listed) if listed else "`provision tree --invert NAME` shows what requires it"
            raise InputError(f"`{recipe.path}` does not list `{name}`", hint)
    return [f"removed `{name}`" for name in names]


def _translate_names(names: Sequence[str], recipe: Recipe, *, conda: bool) -> RecipeDraft:
    draft, manifest, pins = RecipeDraft(), ImportedManifest(), Pins()
    for name in names:
        if conda:
            try:
                draft.add_dependency("conda", values.parse_conda_spec(name))
            except values.InvalidValueError as error:
                raise InputError(error.problem, error.hint) from None
        elif name.lower() in CUDA_LIBRARIES:
            pins.libraries.append(name.lower())
        else:
            read_line(name, "`add`", manifest, (Path(recipe.path.name),))
    translate_manifest(manifest, detect_platform(), pins, draft)
    if problem := next((note for note in draft.notes if note.action in ("check", "dropped")), None):
        raise InputError(f"cannot add `{problem.entry}`: {problem.detail}", "edit the recipe instead")
    resolve_pins(pins, draft)
    return draft


def _get_tables(document: tomlkit.TOMLDocument, recipe: Recipe) -> Any:
    tables: Any = document
    return tables["environments"][recipe.environment] if recipe.environment else tables


def _remove_entries(tables: Any, name: str, *, is_replacing: bool = False) -> int:
    """Return the number of removed entries. An entry with a marker is not replaced: it is for another platform."""
    count = 0
    for table_name, key in _LISTS:
        entries = tables.get(table_name, {}).get(key, [])
        for index in reversed(range(len(entries))):
            if _get_entry_name(entries[index]) == name and not (is_replacing and ";" in entries[index]):
                del entries[index]
                count += 1
    for key in [key for key in tables.get("extensions", {}) if canonicalize_name(key) == name]:
        del tables["extensions"][key]
        count += 1
    if name == "torch" and "torch" in tables.get("stack", {}):
        del tables["stack"]["torch"]
        count += 1
    return count


def _list_names(tables: Any) -> Iterator[str]:
    yield from tables.get("extensions", {})
    for table_name, key in _LISTS:
        yield from map(_get_entry_name, tables.get(table_name, {}).get(key, ()))


def _get_entry_name(entry: str) -> str:
    if wheel := re.fullmatch(r"[^@]*?([^/\\-]+)(-[^/\\-]+){4,5}\.whl", entry):
        return canonicalize_name(wheel[1])
    return canonicalize_name(re.split(r"[^\w.-]", re.sub(r"^[\w./-]+::", "", entry.strip()))[0])
