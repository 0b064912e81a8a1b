"""Reads a whole repository: its dependency files, its extensions, and the versions in its instructions."""

import os
import re
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from packaging.utils import canonicalize_name

from provision.fetch import git
from provision.importers.manifest import ImportedManifest, PipEntry
from provision.importers.names import load_name_rules
from provision.importers.stack import Pin, Pins, extract_cuda_version
from provision.importers.translate import read_into_manifest
from provision.pypi.project import is_project, read_project
from provision.utils.errors import InputError
from provision.utils.files import MIB, detect_encoding

# Of each group, the first file that exists is read.
_DEPENDENCY_FILES = (
    ("environment.yml", "environment.yaml", "env.yml", "env.yaml", "conda.yml", "conda.yaml", "pixi.toml"),
    ("requirements.txt", "requirement.txt", "requirements/runtime.txt", "requirements/base.txt"),
    ("pyproject.toml",),
    ("setup.py",),
)
# In descending order of priority.
_INSTRUCTION_FILES = (
    "install*.sh",
    "setup*.sh",
    "INSTALL*",
    "docs/INSTALL*",
    "README*",
    "Dockerfile",
    "docker/Dockerfile",
)
_VERSION_PATTERNS = {
    "python": r"conda create .*\bpython ?==? ?(3\.\d+)",
    "torch": r"install .*\b(?:py)?torch ?==? ?(\d+\.\d+(?:\.\d+)?)|FROM +pytorch/pytorch:(\d+\.\d+\.\d+)",
    "toolkit": r"install .*\b(?:cudatoolkit|pytorch-cuda|cuda-toolkit)==?(\d+\.\d+)|FROM +\S*nvidia/cuda:(\d+\.\d+)",
}
_CONDA_BUILD_PIN = re.compile(r"(?m)^\s*- [\w.-]+=[\w.!+]+=[\w.+]+\s*$")
_MIN_EXPORT_PINS = 20
_SKIPPED_DIRECTORY = re.compile(r"\..*|build|dist|node_modules|site-packages|__pycache__|tests?|examples?|.*\.egg-info")
_EXTENSION_SCRIPT = re.compile(r"CUDAExtension|CppExtension|\.cu['\"]")
# These bound the time of the search in a tree with data sets.
_MAX_DEPTH, _MAX_ENTRIES_PER_DIRECTORY, _MAX_DIRECTORIES, _MAX_SCRIPTS = 8, 2000, 5000, 2000


@dataclass
class Repository:
    """`modules` are the top-level packages that contain an extension. `date` is that of the last commit."""

    manifest: ImportedManifest = field(default_factory=ImportedManifest)
    version_hints: dict[str, Pin] = field(default_factory=dict)
    imported_modules: set[str] = field(default_factory=set)
    modules: list[str] = field(default_factory=list)
    empty_submodules: list[str] = field(default_factory=list)
    date: str | None = None


def read_repository(root: Path) -> Repository:
    repository = Repository(empty_submodules=git.find_empty_submodules(root), date=git.get_commit_date(root))
    manifest = repository.manifest
    _read_dependency_files(root, manifest)
    scripts = _list_python_files(root)
    listed = {entry.path.resolve() for entry in manifest.pip if entry.path}
    for script in scripts:
        if script.name == "setup.py" and _EXTENSION_SCRIPT.search(_read_text(script)):
            if (directory := script.parent) != root and directory.resolve() not in listed:
                manifest.pip.append(PipEntry(text=os.path.relpath(script), path=directory))
            top_level = directory.relative_to(root).parts[:1] or ((read_project(root).name or "").replace("-", "_"),)
            if top_level[0].isidentifier() and (root / top_level[0] / "__init__.py").is_file():
                repository.modules.append(top_level[0])
    for script in scripts[:_MAX_SCRIPTS]:
        imported = set(re.findall(r"(?m)^(?:import|from) +(\w+)", _read_text(script)))
        repository.imported_modules |= imported
        if script.relative_to(root).parts[0] in repository.modules:
            _add_source_only_imports(imported, root, manifest)
    repository.version_hints = _read_version_hints(root)
    if not (
        manifest.conda
        or manifest.pip
        or repository.version_hints
        or is_project(root)
        or "torch" in repository.imported_modules
    ):
        hint = "name the repository's root; if it is a submodule, run `git submodule update --init --recursive`"
        raise InputError(f"`{root}` has no dependency file, no extension and no code that imports torch", hint)
    return repository


def apply_version_hints(repository: Repository, pins: Pins) -> None:
    """Fill the parts that the dependency files leave without an exact version."""
    for part, hint in repository.version_hints.items():
        existing = getattr(pins, part)
        if all(pin.constraint == "*" for pin in existing) and not (part == "toolkit" and pins.torch_cuda):
            existing.append(hint)
    if "torch" in repository.imported_modules:
        pins.needs_torch = pins.needs_torch or "`import torch`"


def _read_dependency_files(root: Path, manifest: ImportedManifest) -> None:
    """A later file adds only the packages that the earlier ones do not list."""
    groups = ([root / name for name in names if (root / name).is_file()] for names in _DEPENDENCY_FILES)
    paths = [group[0] for group in groups if group] or list(filter(Path.is_file, [root / "conda-lock.yml"]))
    if (
        paths[1:]
        and paths[1].name != "setup.py"
        and len(_CONDA_BUILD_PIN.findall(_read_text(paths[0]))) >= _MIN_EXPORT_PINS
    ):
        reason = f"an export of one machine's environment; `{paths[1].name}` states what the project needs"
        manifest.ignored.append((paths.pop(0).name, reason))
    for path in paths:
        if path.resolve() not in manifest.files_read:
            earlier = list(manifest.pip)
            names = {entry.name for entry in earlier} | {canonicalize_name(entry.name) for entry in manifest.conda}
            paths_listed = {entry.path.resolve() for entry in earlier if entry.path}
            names -= {None, "python", "torch"}  # the pins on a part of the stack are merged later
            read_into_manifest(path, manifest)
            added = [
                entry
                for entry in manifest.pip[len(earlier) :]
                if not entry.path or entry.path.resolve() not in paths_listed
            ]
            manifest.pip[:] = [*earlier, *(entry for entry in added if entry.name not in names or entry.constraint)]
            manifest.ignored += [
                (entry.text, f"it is in `{path.name}`, and an earlier file lists that package")
                for entry in added
                if entry.name in names and entry.specifier and not entry.constraint and entry not in earlier
            ]


def _add_source_only_imports(imported: set[str], root: Path, manifest: ImportedManifest) -> None:
    """Projects such as detectron2 are on no index, so requirements files leave them to the install instructions."""
    for name in sorted(imported & {name for name, source in load_name_rules().repository.items() if source.git}):
        is_listed = any(name in entry.text.lower() for entry in manifest.pip) or any(
            name == entry.name for entry in manifest.conda
        )
        if not is_listed and not (root / name).exists():
            manifest.pip.append(PipEntry(text=f"`import {name}`", name=name))


def _read_version_hints(root: Path) -> dict[str, Pin]:
    hints: dict[str, Pin] = {}
    for path in (path for pattern in _INSTRUCTION_FILES for path in sorted(root.glob(pattern)) if path.is_file()):
        text = _read_text(path).replace("\\\n", " ").replace("\u00a0", " ")
        for part, pattern in _VERSION_PATTERNS.items():
            if part not in hints and (match := re.search(pattern, text)):
                version = next(filter(None, match.groups()))
                hints[part] = Pin(version, f"{part} {version} in {os.path.relpath(path)}", rank=3)
                line = text[match.start() :].partition("\n")[0]
                if part == "torch" and (cuda := extract_cuda_version(line)):
                    hints.setdefault("toolkit", Pin(cuda, f"CUDA {cuda} in {os.path.relpath(path)}", rank=3))
    return hints


def _list_python_files(root: Path) -> list[Path]:
    """Directories with many subdirectories and no Python file, which probably hold data, are searched last."""
    files: list[Path] = []
    queue = deque([(root, 0)])
    for _ in range(_MAX_DIRECTORIES):
        if not queue:
            break
        directory, depth = queue.popleft()
        try:
            with os.scandir(directory) as iterator:
                entries = sorted(islice(iterator, _MAX_ENTRIES_PER_DIRECTORY), key=lambda entry: entry.name)
        except OSError:  # an unreadable data directory
            continue
        if depth and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        scripts = [Path(entry) for entry in entries if entry.name.endswith(".py") and entry.is_file()]
        files += scripts
        children = [
            (Path(entry), depth + 1)
            for entry in entries
            if depth < _MAX_DEPTH
            and entry.is_dir(follow_symlinks=False)
            and not _SKIPPED_DIRECTORY.fullmatch(entry.name)
        ]
        if scripts or len(children) < 20:
            queue.extendleft(reversed(children))
        else:
            queue.extend(children)
    return files


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MIB)
    return re.sub(r"\r\n?", "\n", data.decode(detect_encoding(data), "replace").removeprefix("\ufeff"))
