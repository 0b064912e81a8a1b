"""Inspects the user's Python and finds its compiled extensions."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from provision.host.scripts import STANDALONE_DIRECTORY, run_script
from provision.utils import process
from provision.utils.elf import Binary, read_binary
from provision.utils.errors import InputError
from provision.utils.files import write_atomically

_MAX_DIRECTORIES = 20_000  # of one package; an editable one may hold a data set
_NOT_EXTENSIONS = re.compile(r"torch|functorch|nvidia|cusparselt|triton|build|tests?")
_DISTRIBUTION = re.compile(r"([\w.]+)-(\d+(?:\.\d+)*)[\w.!+]*?\.dist-info")


class PythonInfo(msgspec.Struct, frozen=True, kw_only=True):
    executable: str
    version: str
    prefix: str
    include: str
    paths: tuple[str, ...]
    editable: dict[str, str]
    suffixes: tuple[str, ...]
    torch: str | None  # its directory

    def find_distributions(self) -> dict[str, tuple[str, Path]]:
        """The version and the `.dist-info` directory of each."""
        top_level_names = (
            (_DISTRIBUTION.fullmatch(entry.name), entry)
            for path in reversed(self.paths)
            for entry in _list_entries(path)
        )
        return {
            name[1].lower().replace("_", "-"): (name[2], Path(distribution_name.path))
            for name, distribution_name in top_level_names
            if name
        }


class TorchInfo(msgspec.Struct, frozen=True, kw_only=True):
    version: str
    cuda: str | None
    codes: tuple[str, ...]  # `sm_90`, `compute_120`
    cxx11_abi: bool

    @property
    def release(self) -> str:
        """`2.5.0` of `2.5.0a0+872d972e41.nv24.8`."""
        match = re.match(r"\d+(\.\d+)*", self.version)
        return match[0] if match else "0"


class PythonFindings(msgspec.Struct, frozen=True, kw_only=True):
    """The output of `standalone/inspect_python.py`. `loaded` maps each binary to its loader error, if any."""

    python: PythonInfo | None = None
    torch: TorchInfo | None = None
    import_error: str | None = None
    loaded: dict[str, str | None] = {}
    crashed: dict[str, str] = {}
    computed: int | None = None
    compute_error: str | None = None
    mapped: tuple[str, ...] = ()


class PythonInspection(msgspec.Struct, frozen=True, kw_only=True):
    run: process.ProcessResult
    findings: PythonFindings
    extensions: dict[str, list[Binary]]


def find_python(requested: str | Path | None, environ: Mapping[str, str]) -> Path:
    """Resolve `requested`, an executable or an environment directory. The default is the Python on `PATH`."""
    path = environ.get("PATH", "")
    if requested is None:
        names = ("python",) if os.name == "nt" else ("python3", "python")  # Windows' `python3` opens its Store
        return Path(next(filter(None, (shutil.which(name, path=path) for name in names)), sys.executable)).absolute()
    expanded_path = os.path.expanduser(requested)
    inside = [
        os.path.join(expanded_path, name)
        for name in ("bin/python", "Scripts/python.exe", "python.exe")
        if expanded_path
    ]
    if executable := next(
        filter(None, (shutil.which(candidate, path=path) for candidate in (expanded_path, *inside))), None
    ):
        return Path(executable).absolute()
    problem = "is not a Python, nor an environment with one" if os.path.exists(expanded_path) else "does not exist"
    raise InputError(
        f"`{requested}` {problem}", "give `--python` a program such as `.venv/bin/python`, or its environment"
    )


def inspect_python(
    python: Path, has_gpu: Callable[[], bool], temp_directory: Path, environ: Mapping[str, str], timeout: float
) -> PythonInspection:
    extensions: dict[str, list[Binary]] = {}
    tasks_path = temp_directory / "tasks.json"

    def handle_record(key: str, value: Any) -> None:
        if key == "python":
            extensions.update(find_extensions(msgspec.convert(value, PythonInfo)))
            paths = [str(binary.path) for binaries in extensions.values() for binary in binaries if binary.uses_torch]
            tasks = {"load": paths, "compute": has_gpu(), "seconds": int(timeout / 5) + 1}
            write_atomically(tasks_path, json.dumps(tasks))

    script, request = STANDALONE_DIRECTORY / "inspect_python.py", {"tasks_path": tasks_path}
    result = run_script([python, "-B"], script, request, env=environ, timeout=timeout, on_record=handle_record)
    return PythonInspection(
        run=result.process, findings=msgspec.convert(result.records, PythonFindings), extensions=extensions
    )


def find_extensions(python: PythonInfo) -> dict[str, list[Binary]]:
    """By top-level name, the binaries that link to torch or hold GPU code."""
    tops: dict[str, list[str]] = {name: [path] for name, path in python.editable.items()}
    for entry in (entry for path in python.paths for entry in _list_entries(path)):
        name, dot, suffix = entry.name.partition(".")
        if name.isidentifier() and (not dot or dot + suffix in python.suffixes) and not _NOT_EXTENSIONS.fullmatch(name):
            tops.setdefault(name, []).append(entry.path)
    binaries_by_package = {}
    for name, paths in sorted(tops.items()):
        # As `import` does: the first package of a name, or every part of a namespace.
        paths = [path for path in paths if os.path.isfile(os.path.join(path, "__init__.py"))][:1] or paths
        files = dict.fromkeys(file for path in paths for file in _list_modules(path, python.suffixes))
        binaries = filter(None, map(read_binary, map(Path, files)))
        if matching_binaries := [binary for binary in binaries if binary.codes or binary.uses_torch]:
            binaries_by_package[name] = matching_binaries
    return binaries_by_package


def _list_modules(top: str, suffixes: tuple[str, ...]) -> Iterator[str]:
    if os.path.isfile(top):
        yield top
    for directory, directories, names in islice(os.walk(top), _MAX_DIRECTORIES):
        directories[:] = [name for name in directories if name.isidentifier() and name not in ("__pycache__", "build")]
        # A module built for another Python is never imported by this one.
        yield from (os.path.join(directory, name) for name in names if "." + name.partition(".")[2] in suffixes)


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(directory) as entries:
        return list(entries)
    return []
