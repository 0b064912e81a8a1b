"""conda's `environment.yml`, `conda-lock.yml`, and the text files that `conda list` writes."""

import re
from pathlib import Path

import yaml

from provision.importers.manifest import CondaEntry, ImportedManifest, reject_undecodable
from provision.importers.pip_files import read_line
from provision.recipe import values
from provision.recipe.parse import get_syntax_hint
from provision.utils.errors import InputError

_SHAPE = "write `dependencies:`, and under it one `- name=version` a line"


def read_environment(path: Path, manifest: ImportedManifest) -> None:
    document = _parse_document(path, manifest)
    if "dependencies" not in document:
        _read_conda_lock(document["package"], path, manifest)
        return
    for key, node in document.items():
        if key == "channels":
            manifest.channels += [_get_text(item, path) for item in _get_items(node, path)]
        elif key == "dependencies":
            for item in _get_items(node, path):
                _read_dependency(item, path, manifest)
        elif key in ("name", "prefix"):
            manifest.ignored.append((f"{key}:", "the environment goes to `.provision/env`, or to `--prefix`"))
        else:
            manifest.ignored.append((f"{key}:", "a recipe has no key for it"))


def is_conda_list(text: str) -> bool:
    """Repositories often commit the output of `conda list --export` as `requirements.txt`."""
    return bool(re.search(r"^(# \$ conda create|@EXPLICIT|[\w.-]+=[\w.!+]+=[\w.+]+$)", text, re.MULTILINE))


def read_conda_list(path: Path, manifest: ImportedManifest) -> None:
    for number, line in enumerate(manifest.read(path).splitlines(), 1):
        line, where = line.partition("#")[0].strip(), f"{path}: line {number}"
        if wheel := re.fullmatch(r"([^=]+)=([^=]+)=pypi_0", line):
            read_line(f"{wheel[1]}=={wheel[2]}", where, manifest, (path,))
        elif file := re.fullmatch(r"\w+://.*/([^/]+)-([^-/]+)-([^-/]+?)\.(?:conda|tar\.bz2)", line):
            add_conda_entry("=".join(file.groups()), where, manifest)
        elif line and line != "@EXPLICIT":
            add_conda_entry(line, where, manifest)


def _parse_document(path: Path, manifest: ImportedManifest) -> dict[str, yaml.Node]:
    """Nodes, not values: they know their lines, keep `3.10` as text, and leave aliases unexpanded."""
    text = manifest.read(path)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "a control character"
        where = f"{path}: line {mark.line + 1}" if mark else path
        hint = get_syntax_hint(text, "fix the YAML there; indent with spaces")
        raise InputError(f"{where}: not valid YAML: {problem}", hint) from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply", _SHAPE) from None
    document = {}
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        if (name := _get_text(key, path)) in document:
            raise InputError(f"{_format_location(key, path)}: `{name}` is given twice", "merge the two")
        document[name] = node
    if "dependencies" not in document and not {"metadata", "package"} <= document.keys():
        raise InputError(f"`{path}` is not a conda environment file: it has no `dependencies`", _SHAPE)
    return document


def _read_conda_lock(packages: yaml.Node, path: Path, manifest: ImportedManifest) -> None:
    """The required `linux-64` packages of a `conda-lock.yml`, by version."""
    for item in _get_items(packages, path):
        where = _format_location(item, path)
        nodes = {_get_text(key, path): node for key, node in item.value} if isinstance(item, yaml.MappingNode) else {}
        fields = {key: _get_text(node, path) for key, node in nodes.items() if isinstance(node, yaml.ScalarNode)}
        if not {"name", "version", "manager", "platform"} <= fields.keys():
            raise InputError(f"{where}: a package needs `name`, `version`, `manager` and `platform`", "lock it again")
        if fields["platform"] != "linux-64" or fields.get("optional") == "true":
            continue
        if fields["manager"] == "conda":
            file = re.search(r"-([^-/]+?)\.(?:conda|tar\.bz2)$", fields.get("url", ""))
            add_conda_entry(
                "=".join((fields["name"], fields["version"], *(file.groups() if file else ()))), where, manifest
            )
        elif fields.get("url", "").startswith("git+"):
            read_line(f"{fields['name']} @ {fields['url']}", where, manifest, (path,))
        else:
            read_line(f"{fields['name']}=={fields['version']}", where, manifest, (path,))


def _read_dependency(node: yaml.Node, path: Path, manifest: ImportedManifest) -> None:
    if not isinstance(node, yaml.MappingNode):
        add_conda_entry(_get_text(node, path), _format_location(node, path), manifest)
        return
    for key, value in node.value:
        name = _get_text(key, path)
        if name == "pip":
            for item in _get_items(value, path):
                read_line(_get_text(item, path), _format_location(item, path), manifest, (path,))
        elif name in ("sel(linux)", "sel(unix)"):
            add_conda_entry(_get_text(value, path), _format_location(value, path), manifest)
        elif name.startswith("sel("):
            manifest.count(_format_location(key, path))
            manifest.ignored.append((f"{name}: {_get_text(value, path)}", "it is for another system"))
        else:
            raise InputError(f"{_format_location(key, path)}: `{name}:` is neither a package nor `pip:`", _SHAPE)


def add_conda_entry(text: str, where: str, manifest: ImportedManifest) -> None:
    manifest.count(where)
    reject_undecodable(text, where)
    channel, _, spec = text.rpartition("::")
    spec, _, brackets = spec.partition("[")
    keys = dict(re.findall(r"""(version|build)\s*=\s*['"]?((?<=['"])[^'"]+|[^,\]]+)""", brackets))
    if keys:
        spec += f" {keys.get('version', '' if re.search('[ =<>]', spec) else '*')} {keys.get('build', '')}"
    try:
        name, bounds, build = (*values.parse_conda_spec(spec).split(), "", "")[:3]
    except values.InvalidValueError:
        hint = "write it like `numpy=1.26`; pip's options and URLs go under `- pip:`"
        raise InputError(f"{where}: `{text[:200]}` is not a valid conda requirement", hint) from None
    channel = re.sub(r"/(noarch|(linux|win)-\w+)$", "", channel)
    manifest.conda.append(CondaEntry(text=text, name=name, bounds=bounds.strip(), build=build, channel=channel))


def _get_items(node: yaml.Node, path: Path) -> list[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        return [item for item in node.value if item.value != ""]
    if node.value in ("", "null", "~"):
        return []
    raise InputError(f"{_format_location(node, path)}: expected a list", "start each item with `- `")


def _get_text(node: yaml.Node, path: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(f"{_format_location(node, path)}: expected one value", "check the indentation there")
    reject_undecodable(node.value, _format_location(node, path))
    return str(node.value).strip()


def _format_location(node: yaml.Node, path: Path) -> str:
    return f"{path}: line {node.start_mark.line + 1}"
