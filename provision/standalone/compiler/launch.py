"""Tries the object cache, then each pruned compile, then the plain command."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .nvcc_steps import run_overlapped
from .object_cache import find_entry, restore_object, store_object
from .options import TUNING_VARIABLES, get_output, get_tuning_flags, parse_option
from .overlay import DROPPED_CONDITIONS, list_overlays
from .precompiled import HeaderCache, run_command
from .siblings import read_plan
from .sources import Sources, scan_command
from .storage import compute_digest

# An inline function whose definition was dropped is only a warning, and would fail at load time.
_MISSING_DEFINITION = re.compile(rb"used but never defined|referenced but not defined")


def is_plain_compile() -> bool:
    return os.environ.get("PROVISION_PLAIN_COMPILE", "0") not in ("", "0")


def run_compiler(cache_directory: str, argv: Sequence[str]) -> int:
    directory, entry, output = Path(cache_directory), None, None
    failure_markers: list[Path] = []
    if not is_plain_compile():
        os.environ.update({**TUNING_VARIABLES, **os.environ})
        if "-E" in argv and _preprocess_pruned(directory, argv):
            return 0
    with suppress(OSError):  # such as a read-only environment
        sources = None if is_plain_compile() else scan_command(argv)
        entry = sources and find_entry(directory, sources, argv)
        if entry and restore_object(entry, argv):
            return 0
        output = sources and _compile_pruned(directory, sources, argv, failure_markers)
    if output is None:
        result = run_command(argv)
        output = result.stdout
        if result.returncode:
            sys.stderr.buffer.write(output)
            return result.returncode if result.returncode > 0 else 128 - result.returncode
    sys.stderr.buffer.write(output)
    with suppress(OSError):
        for marker in failure_markers:
            marker.touch()
        sources = scan_command(argv) if entry else None  # again, since a file may have been saved meanwhile
        if entry and sources and entry == find_entry(directory, sources, argv):
            store_object(entry, sources, argv, output)
    return 0


def _add_overlay(argv: Sequence[str], sources: Sources, overlay: Path) -> list[str]:
    option = "-I" if sources.torch_root in [Path(path) for path in parse_option(argv, "-I")] else "-isystem"
    index = next(index for index, argument in enumerate(argv) if argument.startswith("-") or argument == sources.source)
    return [*argv[:index], option, str(overlay), *get_tuning_flags(argv), *argv[index:]]


def _preprocess_pruned(directory: Path, argv: Sequence[str]) -> bool:
    """Write a text that two commands share only if they give the same object. False if the plain command must run."""
    with suppress(OSError):
        sources = scan_command([argument for argument in argv if argument != "-E"]) if get_output(argv) else None
        overlay = sources and next(list_overlays(directory, sources, argv), None)
        if sources and overlay and run_command(_add_overlay(argv, sources, overlay)).returncode == 0:
            tested = json.loads((overlay / DROPPED_CONDITIONS).read_text())  # a retry may need their headers
            definitions = [value for value in parse_option(argv, "-D", "-U") if value.partition("=")[0] in tested]
            with open(get_output(argv), "a") as file:
                print("//", json.dumps(definitions), file=file)
            return True
    return False


def _compile_pruned(
    directory: Path, sources: Sources, argv: Sequence[str], failure_markers: list[Path]
) -> bytes | None:
    """Return the output of the first overlay that compiles. Those that do not are added to `failure_markers`."""
    plan = read_plan(argv)
    for overlay in list_overlays(directory, sources, argv, plan.request if plan else None):
        marker = overlay / f"failed-{compute_digest(os.path.abspath(sources.source))}"
        if marker.exists() or marker in failure_markers:
            continue
        pruned_argv = _add_overlay(argv, sources, overlay)
        headers = HeaderCache(directory, overlay, sources, plan)
        result = run_overlapped(pruned_argv, sources.source, headers.compile_host_code)
        result = result or headers.compile_source(pruned_argv)
        if result.returncode == 0 and not _MISSING_DEFINITION.search(result.stdout):
            return result.stdout
        failure_markers.append(marker)
    return None
