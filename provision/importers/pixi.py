"""pixi's manifest: `pixi.toml`, or `[tool.pixi]` in `pyproject.toml`. Only the default environment is read."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from provision.importers.conda_files import add_conda_entry
from provision.importers.manifest import ImportedManifest, IndexOption, reject_undecodable
from provision.importers.pip_files import parse_entry
from provision.recipe.parse import get_syntax_hint
from provision.utils.errors import InputError
from provision.utils.files import parse_toml

_TARGETS = ("unix", "linux", "linux-64")


class _Table(msgspec.Struct, frozen=True, rename="kebab"):
    pass


class _Dependency(_Table, frozen=True):
    version: str = "*"
    build: str = ""
    channel: str = ""
    extras: tuple[str, ...] = ()
    git: str | None = None
    rev: str | None = None
    tag: str | None = None
    branch: str | None = None
    subdirectory: str | None = None
    url: str | None = None
    path: str | None = None
    editable: bool = False
    index: str | None = None


class _PypiOptions(_Table, frozen=True):
    index_url: str | None = None
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[dict[str, str], ...] = ()


class _Workspace(_Table, frozen=True):
    channels: tuple[str | dict[str, Any], ...] = ()


class _Feature(_Table, frozen=True):
    dependencies: dict[str, str | _Dependency] = {}
    pypi_dependencies: dict[str, str | _Dependency] = {}
    pypi_options: _PypiOptions = _PypiOptions()
    target: "dict[str, _Feature]" = {}


class _Environment(_Table, frozen=True):
    features: tuple[str, ...] = ()


class _Manifest(_Feature, frozen=True):
    workspace: _Workspace = _Workspace()
    project: _Workspace = _Workspace()
    feature: dict[str, _Feature] = {}
    environments: dict[str, list[str] | _Environment] = {}


def read_pixi_file(path: Path, manifest: ImportedManifest) -> None:
    text = manifest.read(path)
    read_pixi_tables(parse_toml(text, path, get_syntax_hint(text, "fix the TOML syntax there")), path, manifest)


def read_pixi_tables(tables: dict[str, Any], path: Path, manifest: ImportedManifest) -> None:
    try:
        document = msgspec.convert(tables, _Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}", "fix it there") from None
    for channel in (*document.workspace.channels, *document.project.channels):
        manifest.channels.append(channel if isinstance(channel, str) else str(channel.get("channel", "")))
    default = document.environments.get("default", [])
    enabled = default.features if isinstance(default, _Environment) else default
    for feature in (document, *(feature for name, feature in document.feature.items() if name in enabled)):
        _read_feature(feature, path, manifest)
    unread = [f"feature.{name}" for name in document.feature if name not in enabled]
    manifest.ignored += [(name, "not in pixi's default environment: add what you need of it") for name in unread]
    manifest.ignored += [(name, "a recipe has no key for it") for name in ("tasks", "activation") if name in tables]


def _read_feature(feature: _Feature, path: Path, manifest: ImportedManifest) -> None:
    layers = (feature, *(feature.target[name] for name in _TARGETS if name in feature.target))
    for name, spec in {name: spec for layer in layers for name, spec in layer.dependencies.items()}.items():
        dependency = _Dependency(spec) if isinstance(spec, str) else spec
        channel = f"{dependency.channel}::" if dependency.channel else ""
        add_conda_entry(f"{channel}{name} {dependency.version} {dependency.build}".strip(), str(path), manifest)
    for name, spec in {name: spec for layer in layers for name, spec in layer.pypi_dependencies.items()}.items():
        dependency = _Dependency(spec) if isinstance(spec, str) else spec
        manifest.count(str(path))
        reject_undecodable(f"{name} {msgspec.json.encode(dependency).decode()}", str(path))
        url, revision = dependency.url, dependency.rev or dependency.tag or dependency.branch
        if dependency.git:
            url = f"git+{dependency.git}" + (f"@{revision}" if revision else "")
            url += f"#subdirectory={dependency.subdirectory}" if dependency.subdirectory else ""
        entry = parse_entry(name + ("" if dependency.version == "*" else dependency.version), str(path), path.parent)
        source_path = path.parent / dependency.path if dependency.path else None
        manifest.pip.append(
            replace(
                entry,
                extras=dependency.extras,
                url=url,
                path=source_path,
                editable=dependency.editable,
                index=dependency.index,
            )
        )
    options = feature.pypi_options
    urls = [("--index-url", options.index_url), *(("--extra-index-url", url) for url in options.extra_index_urls)]
    urls += [("--find-links", link.get("url") or link.get("path")) for link in options.find_links]
    manifest.indexes += [IndexOption(option=option, url=url) for option, url in urls if url]
