"""Finds the current URL of each locked wheel. A lock names only the index, so the index is queried."""

import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

from provision.compat.properties import PYPI
from provision.lock.packages import Wheel
from provision.pypi.indexes import Indexes
from provision.pypi.uv import make_resource_error, run_uv
from provision.utils.errors import ResourceError
from provision.utils.process import ProcessResult


def find_wheel_urls(wheels: Sequence[Wheel], target: Sequence[str], indexes: Indexes) -> dict[str, str]:
    """Return URLs by file name. Each uv process sees one index, so a wheel cannot come from another."""
    urls_by_name: dict[str, str] = {}
    for index in sorted({wheel.index for wheel in wheels}):
        group = [wheel for wheel in wheels if wheel.index == index]
        by_hash = _query_wheel_urls(group, target, indexes)
        for wheel in group:
            if wheel.sha256 not in by_hash:
                hint = f"if its publisher replaced it, run `provision lock --upgrade-package {wheel.name}`"
                raise ResourceError(f"the index `{index}` has no `{wheel.file}` with the locked hash", hint)
            urls_by_name[wheel.file] = by_hash[wheel.sha256]
    return urls_by_name


def has_wheel(requirement: str, target: Sequence[str], indexes: Indexes) -> bool:
    """Whether PyPI has one for `target`, whatever it depends on."""
    with tempfile.TemporaryDirectory() as temp_directory:
        return _query_index([requirement], PYPI, target, indexes, temp_directory).ok


def find_oldest_wheel_version(requirement: str, target: Sequence[str], indexes: Indexes) -> str | None:
    """The oldest version that satisfies `requirement` and has a wheel for `target` on PyPI."""
    with tempfile.TemporaryDirectory() as temp_directory:
        if not _query_index([requirement], PYPI, [*target, "--resolution=lowest"], indexes, temp_directory).ok:
            return None
        (package,) = tomllib.loads(Path(temp_directory, "pylock.toml").read_text("utf-8"))["packages"]
    return str(package["version"])


def _query_wheel_urls(wheels: Sequence[Wheel], target: Sequence[str], indexes: Indexes) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as temp_directory:
        pins = [f"{wheel.name}==={wheel.version}" for wheel in wheels]
        if not (result := _query_index(pins, wheels[0].index, target, indexes, temp_directory)).ok:
            raise make_resource_error(f"find the locked wheels on the index `{wheels[0].index}`", result)
        packages = tomllib.loads(Path(temp_directory, "pylock.toml").read_text("utf-8"))["packages"]
        return {
            entry.get("hashes", {}).get("sha256"): entry.get("url")
            or Path(temp_directory, entry["path"]).resolve().as_uri()
            for package in packages
            for entry in package.get("wheels", ())
        }


def _query_index(
    requirements: list[str], index: str, target: Sequence[str], indexes: Indexes, directory: str
) -> ProcessResult:
    Path(directory, "wheels.in").write_text("\n".join(requirements))
    arguments = ["pip", "compile", "--quiet", "--directory", directory, "wheels.in", "--output-file=pylock.toml"]
    variables = {"UV_DEFAULT_INDEX": url} if (url := indexes.get_url(index)) else {}
    return run_uv([*arguments, "--no-deps", "--only-binary=:all:", *target], indexes, variables=variables)
