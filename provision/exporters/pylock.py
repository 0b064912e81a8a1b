"""`pylock.toml`, the standard lock file for wheels (PEP 751)."""

import tomli_w
from packaging.markers import Marker
from packaging.pylock import Package, PackageWheel, Pylock
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from provision.exporters.context import ExportContext
from provision.resolve.wheels import get_conda_distributions
from provision.utils.platforms import PLATFORMS, is_windows
from provision.utils.versions import get_release_series


def render_pylock(context: ExportContext) -> tuple[str, list[str]]:
    """Return the text and the omissions."""
    locked = {platform: context.lock.platforms[platform] for platform in context.platforms}
    markers = {
        platform: _make_marker(platform, get_release_series(platform_lock.stack.python or ""))
        for platform, platform_lock in locked.items()
    }
    packages = [
        Package(
            name=canonicalize_name(wheel.name),
            version=Version(wheel.version),
            marker=markers[platform],
            wheels=[PackageWheel(name=wheel.file, url=url, hashes={"sha256": wheel.sha256})],
        )
        for platform in context.platforms
        for wheel, url in context.list_wheels(platform)
    ]
    pythons = {get_release_series(platform_lock.stack.python or "") for platform_lock in locked.values()}
    document = Pylock(
        lock_version=Version("1.0"),
        environments=list(markers.values()),
        # uv ignores `environments`, and would silently install nothing for another Python.
        requires_python=SpecifierSet(f"=={min(pythons)}.*") if len(pythons) == 1 else None,
        created_by="provision",
        packages=sorted(packages, key=lambda package: package.name),
    )
    missing = ["the conda packages: Python, the compiler and the CUDA toolkit"]
    if names := sorted(
        {name for platform_lock in locked.values() for name in get_conda_distributions(platform_lock.conda)}
    ):
        missing.append(f"the Python packages that come from conda: {', '.join(names)}")
    return tomli_w.dumps(document.to_dict()), [*missing, *context.list_common_omissions()]


def _make_marker(platform: str, python: str) -> Marker:
    system, machine = ("win32", "AMD64") if is_windows(platform) else ("linux", PLATFORMS[platform].machine)
    return Marker(f"sys_platform == '{system}' and platform_machine == '{machine}' and python_version == '{python}'")
