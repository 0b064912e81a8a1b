"""After a solve: one toolkit, of one release, and one torch."""

import re
from collections.abc import Iterable, Sequence

from provision.compat import rules
from provision.compat.packages import get_packaging_scheme, load_package_rules
from provision.compat.plan import ConflictError
from provision.compat.stack import Conflict, Stack
from provision.lock.packages import CondaPackage, Wheel
from provision.utils.versions import get_major_version, get_release_series, parse_version

_CORE = r"cuda-(nvcc|crt|nvvm|cudart|cccl|thrust)([-_].*)?"
_NUMBERED_AS_CUB = ("cccl", "cuda-cccl-impl")
_CONDA_TORCH = ("pytorch", "pytorch-gpu", "pytorch-cpu", "pytorch-cuda", "libtorch")
_CONDA_TOOLKITS = r"cudatoolkit(-dev)?|nvcc_.*"
_SOURCE = "the packages that the solver picked"


def check_conda_names(names: Iterable[str], solved: Sequence[CondaPackage] = ()) -> None:
    def list_solved_packages(name: str) -> str:
        users = [
            f"`{solved_package.name}`"
            for solved_package in solved
            if any(spec.split()[0] == name for spec in solved_package.depends)
        ]
        return f"the conda package `{name}`" + (f", needed by {', '.join(users)}," if users else "")

    for name in names:
        if name in _CONDA_TORCH:
            fix = "set `torch` under `[stack]`, and take the packages that need it from `pypi`"
            raise _make_conflict_error(
                "second-torch", f"{list_solved_packages(name)} would bring a torch of its own", fix
            )
        if re.fullmatch(_CONDA_TOOLKITS, name):
            fix = (
                "remove it, or the package that needs it; `cuda` and `cuda-libraries` under `[stack]` give the toolkit"
            )
            if "cudnn`" in list_solved_packages(name):
                fix = "use CUDA 12, or remove `cudnn` from `cuda-libraries` and add `nvidia-cudnn-cu11` to `pypi`"
            raise _make_conflict_error(
                "mixed-toolkit-components", f"{list_solved_packages(name)} would bring a second toolkit", fix
            )


def check_conda_packages(stack: Stack, conda: Sequence[CondaPackage]) -> None:
    assert stack.cuda
    check_conda_names([package.name for package in conda], conda)
    toolkit, release = rules.find_toolkit(stack.cuda), get_release_series(stack.cuda)
    assert toolkit

    era = get_packaging_scheme(stack)
    home = next(package.channel for package in conda if package.name == era.nvcc)
    libraries = {
        name
        for library in load_package_rules().library.values()
        if library.in_toolkit
        for name in (library.conda, library.dev)
    }

    def is_mismatched(package: CondaPackage) -> bool:
        if package.name in _NUMBERED_AS_CUB:
            return toolkit.cub not in (None, get_release_series(package.version))
        if package.name in libraries:  # their versions are independent of the release, but constrained by it
            return not era.label and not any(spec.startswith("cuda-version") for spec in package.depends)
        expected_release = (toolkit.cccl or release) if "cccl" in package.name else release
        # Two channels lay the same release out differently.
        return bool(re.fullmatch(_CORE, package.name)) and (get_release_series(package.version), package.channel) != (
            expected_release,
            home,
        )

    if mismatched := list(filter(is_mismatched, conda)):
        listed = ", ".join(f"{package.name} {package.version} from {package.channel}" for package in mismatched)
        fix = "remove the dependency or channel that brings them, or choose another `cuda`"
        raise _make_conflict_error(
            "mixed-toolkit-components", f"CUDA {release} from {home} would be mixed with {listed}", fix
        )
    if not any(package.name.startswith(("cuda-cccl", "cuda-thrust")) for package in conda):
        message = f"the channel has no CUB and Thrust for CUDA {release}"
        raise _make_conflict_error("missing-dev-headers", message, "choose another `cuda`, or a complete mirror")


def check_wheels(stack: Stack, wheels: Sequence[Wheel]) -> None:
    assert stack.cuda
    for wheel in wheels:
        if wheel.name == "torch" and not stack.torch:
            message = "the dependencies need torch, and the stack has none"
            raise _make_conflict_error("second-torch", message, 'set `torch = "*"` under `[stack]`')
        local = parse_version(wheel.version).local
        if wheel.name == "torch" and local not in (None, stack.torch_variant):
            message = f"the index gave torch {wheel.version} in place of {stack.torch_variant}"
            raise _make_conflict_error(
                "nvcc-torch-mismatch", message, "check the index mirror in your pip or uv settings"
            )
        other_runtime = _is_runtime(wheel) and get_major_version(wheel.version) != get_major_version(stack.cuda)
        if other_runtime or (
            wheel.name == "nvidia-cuda-nvcc" and get_release_series(wheel.version) != get_release_series(stack.cuda)
        ):
            message = f"the wheel {wheel.name} {wheel.version} would bring a second toolkit beside CUDA {stack.cuda}"
            fix = "use a build of the package that needs it for this CUDA, or choose another `cuda`"
            raise _make_conflict_error("mixed-toolkit-components", message, fix)


def get_wheel_cuda_series(wheels: Sequence[Wheel]) -> str | None:
    """The CUDA series that torch's own pins ask for."""
    return next((get_release_series(wheel.version) for wheel in wheels if _is_runtime(wheel)), None)


def _is_runtime(wheel: Wheel) -> bool:
    return bool(re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", wheel.name))


def _make_conflict_error(kind: str, message: str, fix: str) -> ConflictError:
    return ConflictError((Conflict(kind=kind, message=message, fix=fix, source=_SOURCE),))
