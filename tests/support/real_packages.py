"""Installs real packages that tests use as tools."""

import os
from unittest import mock

from provision.conda.install import install_conda
from provision.conda.solve import CondaRequest, CondaSolver
from provision.pypi.uv import get_target_arguments, run_uv
from provision.utils.events import ignore_event


def install_conda_specs(prefix, specs, variables, platform="linux-64"):
    glibc = None if platform == "win-64" else "2.28"
    request = CondaRequest(platform=platform, channels=("conda-forge",), specs=tuple(specs), glibc=glibc, cuda="13")
    with mock.patch.dict(os.environ, variables, clear=True):
        install_conda(CondaSolver().solve(request), prefix, platform, ignore_event)
    return prefix


def install_windows_wheels(directory, arguments, variables):
    target = get_target_arguments("win-64", "3.12", None)
    with mock.patch.dict(os.environ, variables, clear=True):
        result = run_uv(["pip", "install", "--target", directory, *target, *arguments])
    assert result.ok, result.output
    return directory


def read_tree(directory, prefix=""):
    """The files under `directory`, as `make_conda_package` takes them."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {prefix + path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
