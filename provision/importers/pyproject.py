"""`pyproject.toml`: the standard tables, and those of uv and Poetry."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from provision.importers.manifest import ImportedManifest, IndexOption, PipEntry, reject_undecodable
from provision.importers.pip_files import parse_entry
from provision.importers.pixi import read_pixi_tables
from provision.pypi.project import read_project
from provision.recipe.parse import get_syntax_hint
from provision.utils.errors import InputError
from provision.utils.files import parse_toml
from provision.utils.redact import is_secret_variable


class _Table(msgspec.Struct, frozen=True, rename="kebab"):
    pass


class _Source(_Table, frozen=True):
    """One entry of `[tool.uv.sources]`, or one of Poetry's dependencies."""

    version: str = "*"
    git: str | None = None
    rev: str | None = None
    tag: str | None = None
    branch: str | None = None
    subdirectory: str | None = None
    path: str | None = None
    url: str | None = None
    editable: bool = False
    develop: bool = False
    workspace: bool = False
    index: str | None = None
    source: str | None = None
    marker: str | None = None
    markers: str | None = None
    extra: str | None = None
    extras: tuple[str, ...] = ()
    optional: bool = False


class _Index(_Table, frozen=True):
    name: str = ""
    url: str | None = None
    explicit: bool = False
    default: bool = False
    priority: str = ""


class _Uv(_Table, frozen=True):
    sources: dict[str, _Source | list[_Source]] = {}
    index: tuple[_Index, ...] = ()
    index_url: str | None = None
    extra_index_url: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    constraint_dependencies: tuple[str, ...] = ()
    override_dependencies: tuple[str, ...] = ()
    dev_dependencies: tuple[str, ...] = ()
    extra_build_dependencies: dict[str, list[str | dict[str, Any]]] = {}
    extra_build_variables: dict[str, dict[str, str]] = {}
    package: bool = True


class _Poetry(_Table, frozen=True):
    dependencies: dict[str, str | _Source | list[_Source]] = {}
    source: tuple[_Index, ...] = ()
    group: dict[str, Any] = {}
    dev_dependencies: dict[str, Any] = {}
    package_mode: bool = True


class _Tool(_Table, frozen=True):
    uv: _Uv = _Uv()
    poetry: _Poetry = _Poetry()
    pixi: dict[str, Any] = {}


class _Project(_Table, frozen=True):
    requires_python: str | None = None
    dependencies: tuple[str, ...] | None = None
    optional_dependencies: dict[str, list[str]] = {}


class _Document(_Table, frozen=True):
    project: _Project = _Project()
    build_system: dict[str, Any] = {}
    dependency_groups: dict[str, Any] = {}
    tool: _Tool = _Tool()


def read_pyproject(path: Path, manifest: ImportedManifest) -> None:
    content = manifest.read(path)
    try:
        document = msgspec.convert(
            parse_toml(content, path, get_syntax_hint(content, "fix the TOML syntax there")), _Document
        )
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}", "fix it there") from None
    project, uv, poetry = document.project, document.tool.uv, document.tool.poetry
    indexes = {index.name: index.url for index in (*uv.index, *poetry.source)}
    for url in (*indexes.values(), uv.index_url, *uv.extra_index_url, *uv.find_links):
        reject_undecodable(url or "", str(path))
    sources = {canonicalize_name(name): source for name, source in uv.sources.items()}
    selected_extra: str | None = None

    def add(text: str, declared_sources: _Source | list[_Source] | None = None, constraint: bool = False) -> None:
        manifest.count(str(path))
        reject_undecodable(text, str(path))
        entry = replace(parse_entry(text, str(path), path.parent), constraint=constraint)
        declared_sources = declared_sources or sources.get(canonicalize_name(entry.name or "")) or _Source()
        candidates = declared_sources if isinstance(declared_sources, list) else [declared_sources]
        candidates = [source for source in candidates if source.extra in (None, selected_extra)]
        markers = [source.marker for source in candidates]
        if all(markers):  # where no source's marker holds, uv uses the default index
            manifest.pip.append(replace(entry, unless_markers=tuple(filter(None, markers))))
        for source in candidates:
            for value in msgspec.structs.astuple(source):
                reject_undecodable(str(value), str(path))
            if source.workspace:
                manifest.ignored.append((text, "a workspace member: add its directory under `[extensions]`"))
            else:
                manifest.pip.append(_apply_source(entry, source, indexes, path.parent))

    if project.requires_python:
        add(f"python{project.requires_python}")
    # Without `dependencies`, they are in `setup.py`, `setup.cfg` or a file that one of them names.
    for text in read_project(path.parent).requires if _is_dynamic(path, project) else project.dependencies or ():
        add(text)
    for name, dependency_spec in poetry.dependencies.items():
        for source in (
            dependency_spec
            if isinstance(dependency_spec, list)
            else [_Source(dependency_spec) if isinstance(dependency_spec, str) else dependency_spec]
        ):
            if source.optional:
                manifest.ignored.append((name, "optional: add it if you need it"))
            else:
                add(name + _convert_poetry_specifier(source.version), source)
    for text in uv.override_dependencies:
        override = parse_entry(text, str(path), path.parent)
        if override.name == "torch" or override.url or override.path:
            manifest.ignored.append((text, "a recipe cannot override torch, nor with a URL or a path"))
        else:
            manifest.overrides.append(text)
    for text in uv.constraint_dependencies:
        add(text, constraint=True)
    # Projects often offer torch only in extras, one for each build. The newest CUDA build is selected.
    extras = [name for name in project.optional_dependencies if re.fullmatch(r"cu(da)?1\d+", name)]
    if extras and not any(entry.name == "torch" for entry in manifest.pip):
        selected_extra = max(extras, key=lambda name: re.sub(r"\D", "", name).ljust(3, "0"))
        for text in project.optional_dependencies[selected_extra]:
            add(text)
    if document.tool.pixi:
        read_pixi_tables(document.tool.pixi, path, manifest)
    _collect_build_settings(uv, manifest)
    _collect_indexes(document, manifest)
    _collect_ignored_entries(document, selected_extra, manifest)
    is_package = document.build_system or path.with_name("setup.py").is_file()
    if is_package and uv.package and poetry.package_mode:
        manifest.pip.append(PipEntry(text="the project itself", path=path.parent, editable=True))


def _is_dynamic(path: Path, project: _Project) -> bool:
    return project.dependencies is None and path.name == "pyproject.toml"


def _apply_source(entry: PipEntry, source: _Source, indexes: dict[str, str | None], directory: Path) -> PipEntry:
    markers = [marker for marker in (entry.marker, source.marker, source.markers) if marker]
    url = source.url or entry.url
    if source.git:
        revision = source.rev or source.tag or source.branch
        url = f"git+{source.git}" + (f"@{revision}" if revision else "")
        url += f"#subdirectory={source.subdirectory}" if source.subdirectory else ""
    return replace(
        entry,
        marker=" and ".join(f"({marker})" for marker in markers) if markers[1:] else next(iter(markers), None),
        extras=(*entry.extras, *source.extras),
        url=url,
        path=directory / source.path if source.path else entry.path,
        editable=source.editable or source.develop,
        index=indexes.get(source.index or source.source or "?"),
    )


def _collect_build_settings(uv: _Uv, manifest: ImportedManifest) -> None:
    for name, entries in uv.extra_build_dependencies.items():
        # A `match-runtime` entry is already satisfied: extensions are built in the environment itself.
        texts = [
            entry if isinstance(entry, str) else str(entry.get("requirement"))
            for entry in entries
            if isinstance(entry, str) or not entry.get("match-runtime")
        ]
        if texts:
            manifest.build_settings.setdefault(canonicalize_name(name), {})["build-requires"] = texts
    for name, variables in uv.extra_build_variables.items():
        secrets = [key for key, value in variables.items() if is_secret_variable(key, value)]
        manifest.ignored += [(key, "a secret: set it in your shell") for key in secrets]
        if public := {key: value for key, value in variables.items() if key not in secrets}:
            manifest.build_settings.setdefault(canonicalize_name(name), {})["env"] = public


def _collect_indexes(document: _Document, manifest: ImportedManifest) -> None:
    uv = document.tool.uv
    options = [("--index-url", uv.index_url), *(("--extra-index-url", url) for url in uv.extra_index_url)]
    options += [("--find-links", url) for url in uv.find_links]
    for index in (*uv.index, *document.tool.poetry.source):
        if not (index.explicit or index.priority == "explicit"):
            options.append(("--index-url" if index.default else "--extra-index-url", index.url))
    manifest.indexes += [IndexOption(option=option, url=url) for option, url in options if url]


def _collect_ignored_entries(document: _Document, selected_extra: str | None, manifest: ImportedManifest) -> None:
    tool = document.tool
    groups = [
        *(
            f"project.optional-dependencies.{name}"
            for name in document.project.optional_dependencies
            if name != selected_extra
        ),
        *(f"dependency-groups.{name}" for name in document.dependency_groups),
        *(f"tool.poetry.group.{name}" for name in tool.poetry.group),
        *(["tool.poetry.dev-dependencies"] if tool.poetry.dev_dependencies else []),
        *(["tool.uv.dev-dependencies"] if tool.uv.dev_dependencies else []),
    ]
    manifest.ignored += [(group, "optional: add what you need of it") for group in groups]


def _convert_poetry_specifier(constraint: str) -> str:
    """`^1.2` is `>=1.2,<2`, `~1.2` is `>=1.2,<1.3`, and a bare version is exact."""
    clauses = []
    for operator, number in re.findall(r"([<>=!~^]*)\s*([0-9][\w.*+!]*)", constraint):
        if operator in ("^", "~"):
            parts = [int(part) for part in re.findall(r"(?:^|\.)([0-9]+)", number)]
            first_set = next((index for index, part in enumerate(parts) if part), len(parts) - 1)
            index = first_set if operator == "^" else min(1, len(parts) - 1)
            clauses += [f">={number}", "<" + ".".join(map(str, [*parts[:index], parts[index] + 1]))]
        else:
            clauses.append(("==" if operator in ("", "=") else operator) + number)
    return "" if "|" in constraint else ",".join(clauses)  # a specifier cannot say "or"
