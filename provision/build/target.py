"""The environment that extensions are built for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from provision.build.compatibility import CompatibilityRule, list_stack_rules
from provision.compat import properties
from provision.environment.model import Environment
from provision.lock.packages import CondaPackage, Wheel
from provision.utils.architectures import format_sm_number
from provision.utils.files import compute_digest

# These describe the login session. They are passed to a build, but are not part of its cache key.
_SESSION_VARIABLE = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|(CUDA|NVIDIA)_VISIBLE_DEVICES|MAX_JOBS|TERM|COLUMNS|LINES"
    r"|_|(OLD)?PWD|SHLVL|PROVISION_\w+"
)
# These would change which Python modules, libraries or repository the build tools use.
_NOT_INHERITED = re.compile(r"(PYTHON|LD_|GIT_(DIR|WORK_TREE|INDEX_FILE))\w*|SUNPRO_DEPENDENCIES|DEPENDENCIES_OUTPUT")
# Windows cannot start a program without several of its own, and MSVC is found through others.
_NOT_INHERITED_ON_WINDOWS = re.compile(r"_?CL_?|_?LINK_?|\w*FLAGS|(NVCC|FORCE|TORCH|CUDA|CMAKE|PYTHON)\w*|\w*DEBUG")


class BuildTarget(msgspec.Struct, frozen=True, kw_only=True):
    prefix: Path
    python: Path
    site_packages: Path
    cuda_home: Path
    state_directory: Path
    variables: dict[str, str]  # every variable that a build receives from the environment and the shell
    user_variables: dict[str, str]  # those of `variables` that come from the shell and can change a build
    cuda: str
    architectures: tuple[str, ...]
    cxx_standard: int  # the oldest that its torch accepts
    has_torch: bool
    settings: dict[str, str]  # the recipe's `[env]` and `+PTX`, which can change any build
    ptx_flags: tuple[str, ...]
    compatibility_rules: tuple[CompatibilityRule, ...]
    toolchain: dict[str, str]  # platform, sysroot, torch, cuda, compiler and python, each as exactly as is known
    packages: str  # digest of the locked packages


def make_build_target(environment: Environment) -> BuildTarget:
    locked, stack = environment.locked, environment.stack
    assert stack.platform and stack.cuda

    def describe_conda_packages(pattern: str) -> str:
        return _hash_packages(package for package in locked.conda if re.fullmatch(pattern, package.name))

    def describe_wheels(pattern: str) -> str:
        return _hash_packages(wheel for wheel in locked.wheels if re.fullmatch(pattern, wheel.name))

    ptx = [name for name in environment.ptx if name in environment.architectures]
    inherited = _get_inherited_variables()
    variables, activation_variables = environment.get_variables(inherited), environment.get_variables({})
    user_names = (inherited.keys() & variables.keys()) - activation_variables.keys() - {"LD_LIBRARY_PATH"}
    return BuildTarget(
        prefix=environment.prefix,
        python=environment.python,
        site_packages=environment.site_packages,
        cuda_home=environment.cuda_home,
        state_directory=environment.state_directory,
        variables=variables,
        user_variables={name: variables[name] for name in user_names if not _SESSION_VARIABLE.fullmatch(name)},
        cuda=stack.cuda,
        architectures=environment.architectures,
        cxx_standard=properties.get_cxx_standard(stack) if stack.torch else 0,
        compatibility_rules=list_stack_rules(stack),
        settings=dict(environment.variables) | {f"+PTX {name}": "" for name in ptx},
        ptx_flags=tuple(
            f"-gencode=arch=compute_{number},code=compute_{number}" for number in map(format_sm_number, ptx)
        ),
        has_torch=bool(stack.torch),
        toolchain={
            "platform": stack.platform,
            "sysroot": describe_conda_packages("sysroot_.*|kernel-headers_.*"),
            "torch": describe_wheels("torch"),
            "cuda": describe_conda_packages("cuda-.*|cccl|lib(cu[a-z]{3,6}|nv[a-z]+|npp)(-dev|-static)?|cudnn|nccl")
            + describe_wheels("nvidia-.*"),
            "compiler": f"{stack.compiler} {stack.cuda_compiler} "
            + describe_conda_packages("(gcc|gxx|binutils)_impl_.*|clang.*"),
            "python": describe_conda_packages("python"),
        },
        packages=compute_digest([locked.conda, locked.wheels])[:16],
    )


def _hash_packages(packages: Iterable[CondaPackage | Wheel]) -> str:
    return compute_digest(sorted(f"{package.file} {package.sha256}" for package in packages))[:16]


def _get_inherited_variables() -> dict[str, str]:
    if os.name == "nt":
        return {name: value for name, value in os.environ.items() if not _NOT_INHERITED_ON_WINDOWS.fullmatch(name)}
    inherited = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    # Many containers expose the driver only through this variable.
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    drivers = [directory for directory in searched if os.path.exists(f"{directory}/libcuda.so.1")]
    return inherited | ({"LD_LIBRARY_PATH": drivers[0]} if drivers else {})
