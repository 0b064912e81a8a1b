"""The wheels of a stack: torch and its family from their own index, the rest from PyPI."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from provision.compat import properties
from provision.compat.binary_packages import list_undeclared_constraints, list_version_bounds
from provision.compat.conditions import parse_requirement_bounds
from provision.compat.selection import list_torch_releases
from provision.compat.stack import Stack
from provision.lock.packages import CondaPackage, Wheel
from provision.pypi.indexes import Indexes
from provision.pypi.links import matches_stack
from provision.pypi.solve import WheelRequest, solve_wheels
from provision.pypi.source_dependencies import SdistsRequiredError, solve_with_sdists
from provision.recipe.model import PlatformSpec
from provision.recipe.values import parse_cutoff_date
from provision.utils.errors import RefusedError, ResourceError
from provision.utils.versions import get_major_version, get_release_series, parse_version

BUILD_TOOLS = ("ninja", "pip", "setuptools", "wheel")
# Wheels for these are taken only when there is none for the stack's own glibc. The lock then says so.
_NEWER_GLIBCS = ("2.31", "2.35", "2.39")
# Their wheels only carry the program, and would overwrite conda's.
_PROGRAM_WHEELS = ("cmake", "ninja", "patchelf")
# Where a conda package's name is not that of the distribution in it.
_DISTRIBUTION_BY_CONDA_NAME = {
    "matplotlib-base": "matplotlib",
    "seaborn-base": "seaborn",
    "py-opencv": "opencv-python",
    "pytables": "tables",
    "msgpack-python": "msgpack",
    "python-build": "build",
    "python-graphviz": "graphviz",
    "python-tzdata": "tzdata",
    "python-fastjsonschema": "fastjsonschema",
    "python-xxhash": "xxhash",
    "python-flatbuffers": "flatbuffers",
    "brotli-python": "brotli",
    "dask-core": "dask",
}


def make_wheel_request(stack: Stack, platform_spec: PlatformSpec, extra: Iterable[str] = ()) -> WheelRequest:
    assert stack.platform and stack.python
    tied = {package: name for name, index in platform_spec.indexes.items() for package in index.packages}
    torch = []
    if stack.torch:
        torch_index_name = properties.get_torch_index_name(stack) != properties.PYPI
        if torch_index_name:
            tied = dict.fromkeys(properties.TORCH_FAMILY, properties.get_torch_index_name(stack)) | tied
        # Those indexes also list CPU wheels without a local version. On ARM some CUDA wheels lack it too.
        local = f"+{stack.torch_variant}" if torch_index_name and stack.platform != "linux-aarch64" else ""
        torch = [f"torch=={stack.torch}" + (local if stack.torch in list_torch_releases() else ".*")]
    family = [f"{name}=={number}.*" for name, number in properties.get_torch_family_versions(stack).items()]
    family += [rule.package + versions for rule, versions in list_version_bounds(stack)]
    return WheelRequest(
        platform=stack.platform,
        python=stack.python,
        glibc=stack.sysroot,
        requirements=(*torch, *BUILD_TOOLS, *map(strip_wheel_url, platform_spec.pypi), *extra),
        constraints=(*list_undeclared_constraints(platform_spec.pypi), *family, *properties.get_package_bounds(stack)),
        package_indexes=tied,
        toolkit_constraints=_list_toolkit_constraints(stack),
        overrides=platform_spec.overrides,
        recipe_cutoff=parse_cutoff_date(platform_spec.exclude_newer) if platform_spec.exclude_newer else None,
        cutoff_exempt=frozenset((*BUILD_TOOLS, *properties.TORCH_FAMILY)),
    )


def strip_wheel_url(requirement: str) -> str:
    return re.sub(r"\s*@ \S+", "", requirement, count=1)


def _list_toolkit_constraints(stack: Stack) -> tuple[str, ...]:
    """Keep NVIDIA's wheels to the stack's CUDA. From CUDA 13 they have no suffix, and include nvcc."""
    series = get_release_series(stack.cuda or "0")
    major = get_major_version(series)
    other_runtimes = (f"nvidia-cuda-runtime-cu{other}<0" for other in (11, 12) if other != major)
    compiler = (f"{name}=={series}.*" for name in ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm"))
    return (*other_runtimes, f"nvidia-cuda-runtime=={major}.*", f"cuda-toolkit=={major}.*", *compiler)


def resolve_matching_wheels(request: WheelRequest, stack: Stack, indexes: Indexes) -> tuple[Wheel, ...]:
    """Like `resolve_wheels`, without the builds whose local version names another torch, CUDA or C++ ABI."""
    if request.newest_bounds:
        constraints = (*request.constraints, *request.newest_bounds)
        request = replace(request, newest_bounds=())
        try:
            return resolve_matching_wheels(replace(request, constraints=constraints), stack, indexes)
        except SdistsRequiredError:
            raise
        except (RefusedError, ResourceError):
            pass
    excluded: list[Wheel] = []
    while True:
        constraints = (*request.constraints, *(f"{wheel.name}!={wheel.version}" for wheel in excluded))
        try:
            wheels = _resolve_within_toolkit(replace(request, constraints=constraints), indexes)
        except RefusedError as error:
            if excluded and not isinstance(error, SdistsRequiredError):
                listed = ", ".join(wheel.version for wheel in excluded[:5])
                message = f"`{excluded[0].name}` has no build for this stack's torch and CUDA, only {listed}"
                raise RefusedError(
                    message, "choose the stack of one of those, or build it under `[extensions]`"
                ) from None
            raise
        # torch itself is pinned by the stack, and checked separately.
        others = [wheel for wheel in wheels if wheel.name != "torch" and not matches_stack(wheel.version, stack)]
        if not others:
            return wheels
        excluded += others


def _resolve_within_toolkit(request: WheelRequest, indexes: Indexes) -> tuple[Wheel, ...]:
    try:
        return resolve_wheels(request, indexes)
    except (RefusedError, ResourceError) as error:
        if isinstance(error, SdistsRequiredError) or not re.search(r"nvidia-|cuda-toolkit", error.message):
            raise
    return resolve_wheels(replace(request, toolkit_constraints=()), indexes)  # `check_wheels` names the conflict


def exempt_torch_dependencies(request: WheelRequest, indexes: Indexes) -> WheelRequest:
    """The recipe's `exclude-newer` may precede the stack's torch, so it does not apply to what torch requires."""
    torch = tuple(requirement for requirement in request.requirements[:1] if requirement.startswith("torch="))
    if not (request.recipe_cutoff and torch):
        return request
    wheels = resolve_wheels(
        replace(request, requirements=torch, recipe_cutoff=None, binary_only=None, toolkit_constraints=()), indexes
    )
    return replace(request, cutoff_exempt=request.cutoff_exempt | {wheel.name for wheel in wheels})


def resolve_wheels(request: WheelRequest, indexes: Indexes) -> tuple[Wheel, ...]:
    try:
        return _solve_with_package_indexes(request, indexes)
    except RefusedError as error:
        if not request.glibc or request.strict or isinstance(error, SdistsRequiredError):
            raise
    # uv's message does not always identify the platform tag as the cause. If it was not, this solve fails too.
    wheels = _solve_with_package_indexes(replace(request, glibc=_NEWER_GLIBCS[-1]), indexes)
    for glibc in _NEWER_GLIBCS[:-1]:
        with suppress(RefusedError):
            return _solve_with_package_indexes(replace(request, glibc=glibc), indexes)
    return wheels


def get_conda_distributions(conda: Sequence[CondaPackage]) -> dict[str, str]:
    """The Python distributions that conda packages install, with their versions."""
    versions_by_name = {}
    for package in conda:
        needs_python = any(re.match(r"python(_abi)?\b(?!-)", spec) for spec in package.depends)
        is_distribution = needs_python and package.name not in ("python", "python_abi", "cpython", "python-gil")
        if is_distribution or package.name in _PROGRAM_WHEELS:
            try:
                number = str(parse_version(package.version))
            except InvalidVersion:
                continue
            versions_by_name[_DISTRIBUTION_BY_CONDA_NAME.get(package.name, str(canonicalize_name(package.name)))] = (
                number
            )
    return versions_by_name


def _solve_with_package_indexes(request: WheelRequest, indexes: Indexes) -> tuple[Wheel, ...]:
    """uv sends a package to its index only when it is asked for by name, not when another package needs it."""

    def list_matching_requirements(names: Iterable[str]) -> WheelRequest:
        return replace(request, requirements=(*request.requirements, *sorted(names)))

    solve = solve_wheels if request.binary_only is None else solve_with_sdists
    # A private name must never be looked up elsewhere. The torch family is on PyPI too, and is added only if needed.
    private = request.package_indexes.keys() - properties.TORCH_FAMILY
    wheels = solve(list_matching_requirements(private), indexes)
    direct = {
        parse_requirement_bounds(requirement).name for requirement in request.requirements if ";" not in requirement
    }
    indirect = ({wheel.name for wheel in wheels} & request.package_indexes.keys()) - direct - private
    return solve(list_matching_requirements(private | indirect), indexes) if indirect else wheels
