"""Checks the free disk space for an install before any download."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from provision.conda import install
from provision.lock.packages import CondaPackage, Wheel
from provision.pypi import installer
from provision.utils.cache_paths import require_writable_cache
from provision.utils.errors import ResourceError
from provision.utils.files import find_existing_ancestor


class _SizeModel(NamedTuple):
    """A lock has only download sizes. Large packages are mostly GPU code, which is already compressed."""

    threshold_bytes: float
    expansion_below_threshold: float
    expansion_above_threshold: float
    max_copied_bytes: float  # the rest of a package is large binaries, which are linked

    def estimate_unpacked_bytes(self, download_bytes: int) -> float:
        below = min(download_bytes, self.threshold_bytes)
        return below * self.expansion_below_threshold + (download_bytes - below) * self.expansion_above_threshold


# Fitted to the stacks in docs/benchmarks.md.
_CONDA_MODEL = _SizeModel(80e6, 4.6, 1.5, 14e6)
_WHEEL_MODEL = _SizeModel(40e6, 3.6, 1.55, 14e6)


class SpaceEstimate(NamedTuple):
    cache_bytes: float
    prefix_bytes: float


def estimate_space(conda: Sequence[CondaPackage], wheels: Sequence[Wheel], *, can_link: bool) -> SpaceEstimate:
    """The additional disk usage. Unless `can_link` to the cache, the prefix receives a copy of every file."""
    packages = [
        *((_CONDA_MODEL, package.size, install.is_cached(package)) for package in conda),
        *((_WHEEL_MODEL, wheel.size, installer.is_cached(wheel)) for wheel in wheels),
    ]
    cache_bytes = prefix_bytes = 0.0
    for model, download_bytes, is_cached in packages:
        unpacked_bytes = model.estimate_unpacked_bytes(download_bytes or 0)
        cache_bytes += 0 if is_cached else unpacked_bytes
        prefix_bytes += min(unpacked_bytes, model.max_copied_bytes) if can_link else unpacked_bytes
    return SpaceEstimate(cache_bytes, prefix_bytes)


def check_disk_space(prefix: Path, conda: Sequence[CondaPackage], wheels: Sequence[Wheel]) -> None:
    cache = require_writable_cache()
    same_device = find_existing_ancestor(cache).stat().st_dev == find_existing_ancestor(prefix).stat().st_dev
    estimate = estimate_space(conda, wheels, can_link=same_device)
    if same_device and estimate.cache_bytes:
        _require_free_space(
            cache, sum(estimate), "move the cache with `PROVISION_CACHE_DIR` and choose another `--prefix`"
        )
    else:
        _require_free_space(cache, estimate.cache_bytes, "move the cache with `PROVISION_CACHE_DIR`")
        _require_free_space(prefix, estimate.prefix_bytes, "choose another `--prefix`")


def _require_free_space(directory: Path, size: float, alternative_hint: str) -> None:
    if size > (free := shutil.disk_usage(find_existing_ancestor(directory)).free):
        message = f"`{directory}` needs about {size / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free"
        raise ResourceError(message, f"free some space, or {alternative_hint}")
