"""`compile_commands.json` for editors: a build's compiler commands, with the paths of the checkout."""

import json
import shlex
from pathlib import Path

from provision.build.source_tree import SourceTree, find_cmake_directories, get_copy_root
from provision.build.target import BuildTarget
from provision.utils.files import compute_digest, write_atomically

FILE_NAME = "compile_commands.json"
_MARKER = "generated-by-provision.o"  # as each entry's `output`, since clangd rejects unknown keys


def store_compile_commands(tree: SourceTree, work_directory: Path, target: BuildTarget) -> None:
    """Keep the commands with the environment, so that a later `build` has them even if it compiles nothing."""
    copy_root = str(get_copy_root(tree, work_directory / "source"))
    entries = {}
    for directory in (*find_cmake_directories(work_directory), work_directory / "reads"):
        for entry in json.loads(path.read_text("utf-8")) if (path := directory / FILE_NAME).is_file() else ():
            arguments = entry.get("arguments") or shlex.split(entry["command"])
            parent, file, *arguments = (
                text.replace(copy_root, str(tree.root)) for text in (entry["directory"], entry["file"], *arguments)
            )
            parent = parent if Path(parent).is_dir() else str(tree.project)
            entries[file] = {"directory": parent, "file": file, "arguments": arguments, "output": _MARKER}
    if entries:
        write_atomically(_get_stored_path(tree.project, target), json.dumps(list(entries.values()), indent=1))


def write_compile_commands(checkout: Path, target: BuildTarget) -> Path | None:
    """Write to `build/`, where clangd looks, unless another tool's file is there."""
    stored_path, path = _get_stored_path(checkout, target), checkout / "build" / FILE_NAME
    if not stored_path.is_file() or (path.exists() and _MARKER.encode() not in path.read_bytes()):
        return None
    try:
        write_atomically(path, stored_path.read_bytes())
    except OSError:  # a read-only checkout, or one where `build` is a file
        return None
    return path


def _get_stored_path(checkout: Path, target: BuildTarget) -> Path:
    return (
        target.state_directory
        / "compile-commands"
        / f"{compute_digest(str(checkout).encode(errors='replace'))[:16]}.json"
    )
