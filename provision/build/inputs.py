"""The inputs of a build that its cache key cannot list beforehand: files outside the source tree, and variables.

They are recorded during the build, and its result is valid only while they are unchanged. An input is named
`KIND:ANCHOR:PATH`, where the anchor is `prefix`, `source` or `system`, or `variable:NAME`.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from provision.build.source_tree import (
    LARGE_FILE_SIZE,
    SourceTree,
    find_cmake_directories,
    is_build_input,
    map_to_checkout,
)
from provision.build.target import BuildTarget
from provision.utils import process
from provision.utils.files import compute_digest, hash_file

MISSING = "missing"
# Within the prefix. The cache key holds the build requirements, and a shared library is not copied into the result.
_COVERED_BY_KEY = re.compile(r".*\.(pyc?|pth|so(\.\d+)*)|.*\.(dist|egg)-info(/.*)?|provision-meta/.*|lib/gcc/.*")
_VIRTUAL_FILE_SYSTEMS = ("/proc/", "/sys/", "/dev/")


class InputReport(msgspec.Struct, kw_only=True):
    """What `standalone/build/recorder.py` wrote. `unobserved` names a program whose reads could not be recorded."""

    read: list[str] = []
    listed: list[str] = []
    stat: list[str] = []
    write: list[str] = []
    variables: list[str] = []
    depfiles: dict[str, str] = {}
    unobserved: str | None = None


class InputContext(msgspec.Struct, frozen=True, kw_only=True):
    """What inputs are resolved against. `source_root` is None unless the source is the user's checkout."""

    target: BuildTarget
    source_root: Path | None = None

    def get_anchors(self) -> dict[str, Path]:
        return {"prefix": self.target.prefix} | ({"source": self.source_root} if self.source_root else {})


def read_report(work_directory: Path, project_directory: Path, target: BuildTarget) -> InputReport:
    """The recorder's report, with the headers of all dependency files added to `read`."""
    report = InputReport(unobserved="a backend that ended without a report")
    with suppress(FileNotFoundError):  # `json` accepts the surrogates of file names that are not UTF-8
        report = InputReport(**json.loads((work_directory / "reads/report.json").read_bytes()))
    depfiles = {Path(path): directory for path, directory in report.depfiles.items()}
    depfiles |= dict.fromkeys((work_directory / "objects").glob("*.o.d"), str(project_directory))
    for build_directory in find_cmake_directories(work_directory):
        for path in build_directory.rglob("*.o.d"):
            depfiles[path] = str(path).rpartition(f"{os.sep}CMakeFiles{os.sep}")[0]
        if (build_directory / ".ninja_deps").exists():
            command = ["ninja", "-t", "deps"]
            lines = process.run_process(command, env=target.variables, cwd=build_directory).output.splitlines()
            report.read += [str(build_directory / line.strip()) for line in lines if line.startswith(" ")]
    for path, directory in depfiles.items():
        with suppress(FileNotFoundError):
            report.read += [os.path.join(directory, name) for name in _parse_depfile(path)]
    return report


def hash_inputs(report: InputReport, tree: SourceTree, work_directory: Path, context: InputContext) -> dict[str, str]:
    """Map the name of each recorded input to its current state."""
    written = set(map(_normalize_path, report.write))
    names = {f"variable:{name}" for name in report.variables}
    for kind, paths in (("read", report.read), ("list", report.listed), ("stat", report.stat)):
        for path in set(map(_normalize_path, set(paths))) - written:
            if location := _locate_input(Path(path), kind, tree, work_directory, context):
                names.add(f"{kind}:{location}")
    return {name: _get_state(name, context) for name in sorted(names)}


def find_changed_inputs(inputs: Mapping[str, str], context: InputContext, *, since_ns: int = 0) -> Iterator[str]:
    """Yield the names of changed inputs. A file of the prefix with a ctime before `since_ns` is not hashed."""
    for name, state in inputs.items():
        if since_ns and name.startswith("read:prefix:") and state != MISSING:
            with suppress(OSError):
                if os.stat(f"{context.target.prefix}/{name.removeprefix('read:prefix:')}").st_ctime_ns < since_ns:
                    continue
        if _get_state(name, context) != state:
            yield name


def get_input_paths(names: Iterable[str], context: InputContext) -> dict[str, Path]:
    """The paths of those inputs whose content was read, by input name."""
    return {name: _resolve_input(name, context) for name in names if name.startswith("read:")}


def _resolve_input(name: str, context: InputContext) -> Path:
    anchor, _, path = name.partition(":")[2].partition(":")
    return context.get_anchors().get(anchor, Path()) / path


def _parse_depfile(path: Path) -> Iterator[str]:
    for token in re.findall(r"(?:[^\s\\]+|\\.)+", os.fsdecode(path.read_bytes())):
        if not token.endswith(":"):
            yield token.replace("\\ ", " ").replace("$$", "$").replace("\\#", "#")


def _normalize_path(path: str) -> str:
    """Remove `..` but keep symbolic links, so that a link that is pointed elsewhere counts as a change."""
    normalized = os.path.normpath(path)
    if ".." in path and os.path.realpath(normalized) != os.path.realpath(path):
        return os.path.realpath(path)
    return normalized


def _locate_input(path: Path, kind: str, tree: SourceTree, work_directory: Path, context: InputContext) -> str | None:
    """Return `ANCHOR:PATH`, or None for a path that the cache key covers or that the build produced."""
    prefix = context.target.prefix
    if path.parent.name == "__pycache__":
        path = path.parent.with_name(f"{path.name.partition('.')[0]}.py")
    is_in_copy = path.is_relative_to(work_directory)
    if is_in_copy:
        if not (context.source_root and (original := map_to_checkout(path, tree, work_directory / "source"))):
            return None
        path = original
    if path.is_relative_to(prefix):
        name = path.relative_to(prefix).as_posix()
        return f"prefix:{name}" if kind == "read" and not _COVERED_BY_KEY.fullmatch(name) else None
    if context.source_root and (is_in_copy or path.is_relative_to(tree.root)):
        name = Path(os.path.relpath(path, tree.root)).as_posix()
        is_hashed = kind != "list" and not tree.files.get(name, "link:").startswith("link:")
        return f"source:{name}" if not is_hashed and is_build_input(path, tree.root) else None
    is_provision_file = path.is_relative_to(Path(__file__).parents[1]) or work_directory.is_relative_to(path)
    return None if is_provision_file or f"{path}/".startswith(_VIRTUAL_FILE_SYSTEMS) else f"system:{path}"


def _get_state(name: str, context: InputContext) -> str:
    kind, _, location = name.partition(":")
    if kind == "variable":  # a digest, since the value may be a secret
        variables = context.target.user_variables
        return compute_digest(ascii(sorted(variables.items()) if location == "*" else variables.get(location)))[:16]
    path = _resolve_input(name, context)
    try:
        status = path.stat()
        if kind == "list":
            return compute_digest(ascii(sorted(entry.name for entry in path.iterdir() if is_build_input(entry, path))))[
                :16
            ]
        if kind == "stat" or not path.is_file():
            return "directory" if path.is_dir() else "file"
        if status.st_size > LARGE_FILE_SIZE:
            return str(status.st_size) if location.startswith("prefix:") else f"{status.st_size}-{status.st_mtime_ns}"
        return hash_file(path)[:32]
    except OSError:
        return MISSING
