"""Lets the recipe's wheels choose an open Python, torch or CUDA.

With the stack pinned first, uv would silently backtrack to an old release of a package that needs another stack.
"""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace
from packaging.requirements import Requirement

from provision.compat import rules
from provision.compat.properties import TORCH_FAMILY
from provision.compat.request import StackRequest
from provision.compat.selection import select_stack
from provision.compat.stack import Stack
from provision.lock.packages import Wheel
from provision.pypi.indexes import Indexes
from provision.pypi.solve import WheelRequest, solve_wheels
from provision.pypi.source_dependencies import NEWEST_GLIBC
from provision.recipe.model import PlatformSpec
from provision.resolve.consistency import get_wheel_cuda_series
from provision.resolve.wheels import resolve_wheels
from provision.utils.errors import ProvisionError
from provision.utils.threads import open_thread_pool
from provision.utils.versions import (
    get_major_version,
    is_range,
    matches_constraint,
    normalize_constraint,
    parse_version,
)

_MAX_OLDER_PYTHONS = 4  # each is a solve


def list_older_pythons(request: StackRequest, stack: Stack) -> list[str]:
    """The versions that `request` allows below the stack's, newest first."""
    versions = rules.load_parts()["python"].versions
    allowed = (name for name in reversed(versions) if matches_constraint(name, request.stack.python or "*"))
    return [name for name in allowed if parse_version(name) < parse_version(stack.python or "0")][:_MAX_OLDER_PYTHONS]


def steer_request(
    request: StackRequest, stack: Stack, platform_spec: PlatformSpec, wheel_request: WheelRequest
) -> tuple[StackRequest, tuple[str, ...]]:
    """Solve the wheels without pinning the stack.

    Return `request` narrowed to what the newest releases of new requirements need, and lower bounds on those releases.
    """
    requirements = tuple(line for line in wheel_request.requirements if line in platform_spec.pypi)
    # A name that `find-links` may hold must not be looked up on an index.
    if platform_spec.find_links or set(requirements) <= {*TORCH_FAMILY, "numpy"}:
        return request, ()
    torch, indexes = request.stack.torch, Indexes(platform_spec.indexes)
    bounds = ",".join(filter(None, (normalize_constraint(torch or "*"), f"<={stack.torch}")))
    free_request = replace(
        wheel_request,
        requirements=requirements,
        constraints=(f"torch{bounds}",) if torch else (),
        toolkit_constraints=(),
        package_indexes={name: url for name, url in wheel_request.package_indexes.items() if name not in TORCH_FAMILY},
        cutoff_exempt=frozenset(),
        accepts_sdists=True,
    )
    pythons = [free_request.python, *list_older_pythons(request, stack)]
    python, wheels, newest = _find_python(free_request, pythons, indexes)
    if python != stack.python:
        request = _narrow_request(request, python=python)
    if is_range(torch) if torch else is_range(request.stack.cuda or "*"):
        with suppress(ProvisionError):  # the real solve reports it
            request = _apply_solution(request, stack, wheels or resolve_wheels(free_request, indexes))
    return request, newest


def _find_python(
    request: WheelRequest, pythons: Sequence[str], indexes: Indexes
) -> tuple[str, tuple[Wheel, ...] | None, tuple[str, ...]]:
    """Return the first of `pythons` that supports the newest release of each new requirement, its wheels and bounds."""
    settled = {*TORCH_FAMILY, *request.provided, *request.preferred_sdists, *(wheel.name for wheel in request.keep)}
    new_requirements = tuple(line for line in request.requirements if Requirement(line).name not in settled)

    def list_newest(python: str, requirements: tuple[str, ...]) -> tuple[Wheel, ...]:
        with suppress(ProvisionError):
            query = replace(
                request, python=python, requirements=requirements, binary_only=frozenset(), no_dependencies=True
            )
            return solve_wheels(query, indexes)
        return ()

    with open_thread_pool(len(pythons)) as workers:
        futures = [workers.submit(list_newest, python, new_requirements) for python in pythons if new_requirements]
        listed = sorted(
            (wheel for future in futures for wheel in future.result()), key=lambda wheel: parse_version(wheel.version)
        )
    pins = {wheel.name: f"{wheel.name}>={parse_version(wheel.version).public}" for wheel in listed}
    bounds = tuple(pins.values())
    request = replace(
        request, constraints=(*request.constraints, *bounds), glibc=request.glibc and NEWEST_GLIBC, strict=True
    )
    for python in pythons if bounds else ():
        with suppress(ProvisionError):
            return python, resolve_wheels(replace(request, python=python), indexes), bounds
    return pythons[0], None, ()


def _apply_solution(request: StackRequest, stack: Stack, wheels: Sequence[Wheel]) -> StackRequest:
    torch = next((parse_version(wheel.version).public for wheel in wheels if wheel.name == "torch"), None)
    if request.stack.torch:
        return _narrow_request(request, torch=torch) if torch and torch != stack.torch else request
    major = get_major_version(get_wheel_cuda_series(wheels) or stack.cuda or "0")
    if major == get_major_version(stack.cuda or "0"):
        return request
    bounds = filter(None, (normalize_constraint(request.stack.cuda or "*"), f">={major},<{major + 1}"))
    return _narrow_request(request, cuda=",".join(bounds))


def _narrow_request(request: StackRequest, **keys: str) -> StackRequest:
    """Apply `keys`, unless no stack works with them."""
    narrowed = replace(request, stack=replace(request.stack, **keys))
    return narrowed if select_stack(narrowed, only_working=True) else request
