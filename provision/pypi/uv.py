"""Runs uv, isolated from the surrounding project and settings."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from provision.pypi.indexes import Indexes
from provision.utils import process
from provision.utils.cache_paths import get_cache_path
from provision.utils.errors import ResourceError
from provision.utils.network import NETWORK_HINT, get_stall_timeout
from provision.utils.platforms import PLATFORMS, is_windows


def run_uv(
    arguments: Sequence[str | Path],
    indexes: Indexes | None = None,
    *,
    variables: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> process.ProcessResult:
    """Pass URLs in `variables`: other users of the machine can read a command line."""
    from uv import find_uv_bin

    fixed = {
        "UV_CACHE_DIR": str(get_cache_path("uv")),
        "UV_NO_CONFIG": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_HTTP_TIMEOUT": str(get_stall_timeout()),
        "UV_NO_WRAP": "1",
    }
    environment = (indexes or Indexes({})).get_variables() | fixed | dict(variables or {})
    return process.run_process([find_uv_bin(), "--color=never", *arguments], env=environment, on_line=on_line)


def get_target_arguments(platform: str, python: str, glibc: str | None) -> list[str]:
    """Arguments that pick wheels for an interpreter that is not installed."""
    system = "pc-windows-msvc" if is_windows(platform) else f"manylinux_{(glibc or '2.28').replace('.', '_')}"
    target = f"{PLATFORMS[platform].machine}-{system}"
    return ["--python", sys.executable, "--python-version", python, "--python-platform", target]


def extract_uv_error(result: process.ProcessResult) -> str:
    """uv's error, without the progress lines before it."""
    lines = result.output.strip().splitlines()
    start = next((index for index, line in enumerate(lines) if line.lstrip().startswith(("error", "\u00d7"))), 0)
    return "\n".join(lines[start : start + 20]).strip().removeprefix("error: ").removeprefix("\u00d7 ")


def make_resource_error(doing: str, result: process.ProcessResult) -> ResourceError:
    reason = extract_uv_error(result)
    hint = NETWORK_HINT
    if "Hash mismatch" in reason:
        hint = "the server's file is not the one that was locked; if its publisher replaced it, run `provision lock`"
    elif "No space left" in reason:
        hint = "free some space, or move the cache with `PROVISION_CACHE_DIR`"
    elif "--offline" in result.command:
        hint = "run once without `--offline` to fill the cache"
    return ResourceError(f"cannot {doing}: {reason}", hint)
