"""Keeps objects by the content of their sources, so that returning to a branch or a flag compiles nothing."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from .options import get_depfile, get_output, parse_option
from .sources import Sources
from .storage import ENVIRONMENT_FILE, compute_digest, describe_toolchain, get_file_identity, touch_entry, write_entry

MAX_BYTES = 2_000_000_000
# The object then depends on more than the included files, or is not the only output.
_UNCACHEABLE_CODE = re.compile(r"__has_include|__(DATE|TIME|TIMESTAMP)__|\.incbin|include_next|#\s*embed")
_UNCACHEABLE_OPTION = re.compile(
    r"-(save-temps|keep|gsplit-dwarf|coverage|f(test-coverage|profile|auto-profile|dump|stack-usage|plugin)|specs|wrapper)"
    r"|=native|__(DATE|TIME|TIMESTAMP)__"
)


def find_entry(directory: Path, sources: Sources, argv: Sequence[str]) -> Path | None:
    """The cache entry of the command, which may not exist. None if the command cannot be cached."""
    options = " ".join([*argv, *(os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))])
    if not all(_get_output_paths(argv).values()) or not directory.with_name(ENVIRONMENT_FILE).exists():
        return None
    if _UNCACHEABLE_CODE.search(sources.code) or _UNCACHEABLE_OPTION.search(options):
        return None
    digests = {path: hashlib.sha256(content).hexdigest() for path, content in sources.files.items()}
    return (
        directory / "objects" / compute_digest([list(argv), os.getcwd(), digests, describe_toolchain(directory, argv)])
    )


def restore_object(entry: Path, argv: Sequence[str]) -> bool:
    """Write the entry's files where the command would, unless a header outside the key has changed."""
    if not touch_entry(entry):
        return False
    headers = json.loads((entry / "headers.json").read_text())
    if any(get_file_identity(path) != identity for path, identity in headers.items()):
        shutil.rmtree(entry)
        return False
    for name, path in _get_output_paths(argv).items():
        shutil.copyfile(entry / name, path)
    sys.stderr.buffer.write((entry / "output").read_bytes())
    return True


def store_object(entry: Path, sources: Sources, argv: Sequence[str], output: bytes) -> None:
    files = {name: Path(path).read_bytes() for name, path in _get_output_paths(argv).items()}
    words = re.findall(r"(?:\\.|\S)+", os.fsdecode(files["depfile"]).replace("\\\n", " "))
    paths = {re.sub(r"\\([ #])|(\$)\$", r"\1\2", word) for word in words if not word.endswith(":")}
    in_key = set(map(os.path.realpath, [*sources.files, *_get_output_paths(argv).values(), *parse_option(argv, "-MT")]))
    headers = {path: get_file_identity(path) for path in paths if os.path.realpath(path) not in in_key}
    if all(headers.values()):
        write_entry(entry, {**files, "output": output, "headers.json": json.dumps(headers).encode()}, MAX_BYTES)


def _get_output_paths(argv: Sequence[str]) -> dict[str, str]:
    return {"object": get_output(argv), "depfile": get_depfile(argv)}
