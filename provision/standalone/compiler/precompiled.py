"""Keeps a precompiled header for the includes that a file starts with, once gcc has parsed them repeatedly."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .options import (
    PREPROCESSOR_OPTIONS,
    TARGET_OPTIONS,
    get_depfile,
    get_output,
    parse_option,
    remove_input_and_outputs,
    remove_options,
)
from .siblings import DIRECTORY_VARIABLE, Plan
from .sources import INCLUDE, Sources
from .split_points import can_split, find_project_code, find_split_points, replace_prefix_with_pch
from .storage import compute_digest, create_entry, describe_toolchain, touch_entry

MAX_BYTES = 1_000_000_000
MIN_USE_COUNT = 2  # writing the header costs about what one use saves
_RETRY_INTERVAL = 8  # in uses, after a failure or an eviction
_SHARED_FRACTION = 0.9
_HEADER = "header.h"
_DEBUG_OPTION = re.compile("-g(?!0)")


def run_command(argv: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, close_fds=False)


class HeaderCache:
    """Runs gcc for one source. Uses are counted in `overlay`, and evicted with it."""

    def __init__(self, directory: Path, overlay: Path, sources: Sources, plan: Plan | None) -> None:
        self._directory, self._overlay, self._sources, self._plan = directory, overlay, sources, plan
        self._store = Path(os.environ[DIRECTORY_VARIABLE] if plan else directory, "precompiled")
        self._header_directories = (sys.prefix, str(directory))
        self._diagnostics_marker = overlay / f"diagnostics-{compute_digest(os.path.abspath(sources.source))}"

    def compile_source(self, argv: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
        settings = remove_options(remove_input_and_outputs(argv, self._sources.source), *PREPROCESSOR_OPTIONS)
        includes = [name for delimiter, name in INCLUDE.findall(self._sources.code) if delimiter == "<"]
        # Counted by the names of the includes, so that a first compile does not pay for preprocessing.
        use_count = self._count_use(argv, [settings, includes]) if can_split(argv, self._sources.source) else 0
        if use_count < (1 if self._plan else MIN_USE_COUNT):
            return run_command(argv)
        needs_target = get_depfile(argv) and not parse_option(argv, *TARGET_OPTIONS)
        target = ["-MQ", get_output(argv)] if needs_target else []
        result = subprocess.run([*remove_options(argv, "-o"), "-E", *target], capture_output=True)
        split_points = list(find_split_points(result.stdout, self._header_directories))
        if result.returncode or result.stderr or not split_points:
            return run_command(argv)
        entries = [
            (self._get_entry(argv, [settings, point.digest.hex()]), offset, point.size)
            for point, offset in split_points
        ]
        # The files of a plan may differ in the small headers that follow torch's.
        min_size = entries[-1][2] * (_SHARED_FRACTION if self._plan else 1)
        existing = [item for item in reversed(entries) if self._plan and item[0].exists()]
        entry, offset, _ = [*existing, *(item for item in entries if item[2] >= min_size)][0]
        if not self._ensure_header(entry, [*settings, "-fpreprocessed"], result.stdout[:offset], use_count):
            return run_command(argv)
        with tempfile.TemporaryDirectory() as directory:
            remainder = Path(directory, "remainder.ii")
            remainder.write_bytes(replace_prefix_with_pch(result.stdout, offset, entry / f"{_HEADER}.gch"))
            return self._compile_remainder([*settings, "-c", str(remainder), "-o", get_output(argv)], argv)

    def compile_host_code(self, argv: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
        """`argv` is nvcc's last step. Its input is temporary, and includes only the toolkit's and generated files."""
        source = next((Path(argument) for argument in argv if argument.endswith(".cudafe1.cpp")), None)
        if not source or not can_split(argv[:1], source.name):
            return run_command(argv)
        text = source.read_bytes().partition(b"\n")[2]  # the first line names the source
        offset = find_project_code(text, self._header_directories)
        settings = remove_options(remove_input_and_outputs(argv, str(source)), "-x")
        digest = hashlib.sha256(text[:offset]).hexdigest()
        entry = self._get_entry(argv, [remove_options(settings, "-I", "-isystem"), digest])
        use_count = self._count_use(argv, entry.name) if offset else 0
        if not use_count or not self._ensure_header(entry, settings, text[:offset], use_count):
            return run_command(argv)
        remainder = source.with_suffix(".remainder.cpp")
        remainder.write_bytes(b'#include "%b"\n%b' % (os.fsencode(entry / _HEADER), text[offset:]))
        return self._compile_remainder([str(remainder) if item == str(source) else item for item in argv], argv)

    def _get_entry(self, argv: Sequence[str], key: object) -> Path:
        return self._store / compute_digest([key, describe_toolchain(self._directory, argv)])

    def _count_use(self, argv: Sequence[str], key: object) -> int:
        """0 if `argv` must run as it is. Debugging information would name the header."""
        if not get_output(argv) or any(map(_DEBUG_OPTION.match, argv)) or self._diagnostics_marker.exists():
            return 0
        with open(self._overlay / f"uses-{self._get_entry(argv, key).name}", "ab", buffering=0) as file:
            file.write(b".")
            return file.tell()

    def _ensure_header(self, entry: Path, settings: Sequence[str], header: bytes, use_count: int) -> bool:
        """Precompile `header` if that is expected to pay, and return whether `entry` exists."""
        if DIRECTORY_VARIABLE in os.environ:  # a header for each of many files would be evicted before its use
            should_write = bool(self._plan and self._plan.is_writer)
        else:
            should_write = use_count % _RETRY_INTERVAL == MIN_USE_COUNT
        if should_write and not entry.exists():
            with suppress(OSError, subprocess.CalledProcessError), create_entry(entry, MAX_BYTES) as temporary:
                path = temporary / _HEADER
                path.write_bytes(header)
                run_command([*settings, "-x", "c++-header", str(path), "-o", f"{path}.gch"]).check_returncode()
        return touch_entry(entry)

    def _compile_remainder(self, command: Sequence[str], argv: Sequence[str]) -> subprocess.CompletedProcess[bytes]:
        """Diagnostics come from `argv`, since gcc does not keep diagnostic pragmas in a precompiled header.

        A planned compile is not repeated for its warnings, which only go to the build's log.
        """
        result = run_command(command)
        if result.returncode or (result.stdout and not self._plan):
            result = run_command(argv)
            if result.returncode == 0:
                self._diagnostics_marker.touch()
        return result
