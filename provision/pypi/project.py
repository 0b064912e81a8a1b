"""Reads a source tree's metadata statically: its `setup.py` may need torch, a compiler or a GPU."""

import ast
import configparser
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from provision.utils.errors import InputError
from provision.utils.files import MIB, parse_toml, read_text

LEGACY_BACKEND = "setuptools.build_meta:__legacy__"
# Modules that setup scripts commonly import without declaring them.
DISTRIBUTION_BY_MODULE = {
    "Cython": "cython",
    "cmake": "cmake",
    "numpy": "numpy",
    "packaging": "packaging",
    "pkg_resources": "setuptools<81",
    "psutil": "psutil",
    "pybind11": "pybind11",
    "setuptools_scm": "setuptools-scm",
    "skbuild": "scikit-build",
}


class Project(msgspec.Struct, frozen=True, kw_only=True):
    """`name` and `version` are None where only running `setup.py` would tell."""

    name: str | None
    version: str | None
    requires: tuple[str, ...]
    build_requires: tuple[str, ...] = ()
    backend: str = LEGACY_BACKEND
    backend_path: tuple[str, ...] = ()
    imports_torch: bool = False
    variables: tuple[str, ...] = ()  # those that `setup.py` reads


class _BuildSystem(msgspec.Struct, rename="kebab"):
    requires: list[str] = []
    build_backend: str = LEGACY_BACKEND
    backend_path: list[str] = []


class _ProjectTable(msgspec.Struct):
    name: str | None = None
    version: str | None = None
    dependencies: list[str] | None = None


class _Pyproject(msgspec.Struct, rename="kebab"):
    build_system: _BuildSystem = msgspec.field(default_factory=_BuildSystem)
    project: _ProjectTable = msgspec.field(default_factory=_ProjectTable)
    tool: dict[str, Any] = {}


def is_project(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("setup.py", "pyproject.toml"))


def read_project(directory: Path, shown: str | None = None) -> Project:
    """`shown` names the project in error messages, where a temporary directory would be meaningless."""
    origin = shown or directory
    if not is_project(directory):
        if not any(directory.iterdir()):
            raise InputError(
                f"`{origin}` is empty", "if it is a submodule, run `git submodule update --init --recursive`"
            )
        nested = sorted(path.parent for pattern in ("*/setup.py", "*/*/setup.py") for path in directory.glob(pattern))
        hint = (
            f"did you mean its directory `{nested[0].relative_to(directory)}`?"
            if nested
            else "name the project's directory"
        )
        raise InputError(f"`{origin}` has neither `setup.py` nor `pyproject.toml`", hint)
    pyproject, script, config = _read_pyproject(directory), _SetupScript(directory), _read_setup_cfg(directory)
    published = HeaderParser().parsestr(_read_optional_text(directory / "PKG-INFO"))
    names = (published["Name"], pyproject.project.name, script.get_argument("name"), config.get("metadata.name"))
    name = next((canonicalize_name(name) for name in names if isinstance(name, str)), None)
    if name is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", name):
        raise InputError(f"`{origin}` is named `{name}`, which is not a package name", "fix it there")
    versions = (published["Version"], pyproject.project.version, script.get_argument("version"))
    candidates = (
        pyproject.project.dependencies,
        published.get_all("Requires-Dist"),
        _read_egg_requirements(directory) if published else None,
        script.get_argument("install_requires"),
        config.get("options.install_requires"),
        _read_requirements_file(directory, pyproject, script),
    )
    # Or it would take whichever one the machine has.
    runs_cmake = "scikit_build" in pyproject.build_system.build_backend or re.search(r"[\"']cmake[\"']", script.text)
    build_requires = (
        *pyproject.build_system.requires,
        *_split_requirement_lines(script.get_argument("setup_requires") or config.get("options.setup_requires")),
        *(["cmake"] if runs_cmake else []),
        *(["torch"] if script.needs_torch else []),
        *(DISTRIBUTION_BY_MODULE[module] for module in script.imports & DISTRIBUTION_BY_MODULE.keys()),
    )
    return Project(
        name=name,
        version=_select_valid_version(
            (*versions, config.get("metadata.version"), _read_module_version(directory, name))
        ),
        requires=parse_requirements(
            _split_requirement_lines(next((candidate for candidate in candidates if candidate is not None), None)),
            origin,
        ),
        build_requires=parse_requirements(build_requires, origin),
        backend=pyproject.build_system.build_backend,
        backend_path=tuple(pyproject.build_system.backend_path),
        imports_torch="torch" in script.text,
        variables=tuple(
            sorted(set(re.findall(r"""(?:getenv\(|environ(?:\.get\(|\[))\s*["'](\w+)["'](?!\] *=[^=])""", script.text)))
        ),
    )


def parse_requirements(lines: Iterable[str], origin: object) -> tuple[str, ...]:
    """In one spelling and order, without those that only an extra brings."""
    requirement_texts = set()
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            raise InputError(
                f"`{origin}` requires `{line}`, which is not a valid requirement", "fix it there"
            ) from None
        requirement.name = canonicalize_name(requirement.name)
        if not re.search(r"\bextra ==", str(requirement.marker)):
            requirement_texts.add(str(requirement))
    return tuple(sorted(requirement_texts))


class _SetupScript:
    """The plain values in a `setup.py`."""

    def __init__(self, directory: Path) -> None:
        self.text = _read_optional_text(directory / "setup.py")
        self.tree = ast.Module(body=[], type_ignores=[])
        # It may use newer syntax than this Python. A real syntax error is reported by the build.
        with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(self.text)
        nodes = list(ast.walk(self.tree))
        self.imports = {alias.name.split(".")[0] for n in nodes if isinstance(n, ast.Import) for alias in n.names}
        self.imports |= {(n.module or "").split(".")[0] for n in nodes if isinstance(n, ast.ImportFrom)}
        always = (ast.unparse(n) for n in self.tree.body if isinstance(n, ast.Import | ast.ImportFrom))
        self.needs_torch = any(re.match(r"(import|from) torch\b", line) for line in always)
        self.calls = [n for n in nodes if isinstance(n, ast.Call) and re.search(r"\bsetup$", ast.unparse(n.func))]
        self.assigned = {
            ast.unparse(n.targets[0] if isinstance(n, ast.Assign) else n.target): n.value
            for n in reversed(nodes)
            if isinstance(n, ast.Assign | ast.AnnAssign)
        }

    def get_argument(self, name: str) -> Any:
        """The value of one of `setup()`'s arguments, or None if it is not there or is computed."""
        keyword_values = (keyword.value for call in self.calls for keyword in call.keywords if keyword.arg == name)
        with suppress(ValueError, TypeError, RecursionError):
            return self._evaluate_node(next(keyword_values, None))
        return None

    def _evaluate_node(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value=str(text)):
                return text
            case ast.Name(id=name):
                return self._evaluate_node(self.assigned.get(name))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._evaluate_node(item) for item in items]
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._evaluate_node(left) + self._evaluate_node(right)
        raise ValueError


def _read_optional_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def _split_requirement_lines(value: Any) -> Iterator[str]:
    for line in value.splitlines() if isinstance(value, str) else value or ():
        if (text := re.sub(r"(^|\s)#.*", "", str(line)).strip()) and not text.startswith(("-", "file:")):
            yield text


def _read_pyproject(directory: Path) -> _Pyproject:
    if not (path := directory / "pyproject.toml").is_file():
        return _Pyproject()
    try:
        return msgspec.convert(parse_toml(read_text(path, 4 * MIB), path), _Pyproject)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}", "fix it there") from None


def _read_setup_cfg(directory: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(_read_optional_text(directory / "setup.cfg"), source=str(directory / "setup.cfg"))
    except configparser.Error as error:
        raise InputError(error.message, "fix it there") from None
    return {f"{section}.{key}": value for section in parser.sections() for key, value in parser.items(section)}


def _read_egg_requirements(directory: Path) -> list[str] | None:
    """Older sdists list their requirements only in an `.egg-info` directory."""
    from importlib.metadata import PathDistribution

    class EggInfo(PathDistribution):
        def read_text(self, filename: str | os.PathLike[str]) -> str | None:
            # From Python 3.15, `requires` raises an error where `PKG-INFO` is missing.
            return super().read_text(filename) or ("Name: unknown" if filename == "PKG-INFO" else None)

    metadata_files = sorted(
        [*directory.glob("*.egg-info"), *directory.glob("*/*.egg-info")], key=lambda path: len(path.parts)
    )
    return EggInfo(metadata_files[0]).requires or [] if metadata_files else None


def _read_requirements_file(directory: Path, pyproject: _Pyproject, script: _SetupScript) -> str:
    files = pyproject.tool.get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file", [])
    if not files and "install_requires" in script.text:
        files = re.findall(r"""["'](requirements\.txt|requirements/runtime\.txt)["']""", script.text)[:1]
    return "\n".join(_read_optional_text(directory / name) for name in ([files] if isinstance(files, str) else files))


def _read_module_version(directory: Path, name: str | None) -> str | None:
    package = directory / (name or "").replace("-", "_")
    text = _read_optional_text(package / "__init__.py") + _read_optional_text(package / "version.py")
    match = re.search(r"""^__version__ = ["'](.+)["']""", text, re.MULTILINE)
    return match[1] if match else None


def _select_valid_version(candidates: Iterable[Any]) -> str | None:
    for candidate in filter(None, candidates):
        with suppress(InvalidVersion):
            return str(Version(str(candidate)))
    return None
