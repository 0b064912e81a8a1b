"""Packages that both conda and the wheels need. conda installs them, in versions that the wheels accept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from provision.lock.packages import CondaPackage, Wheel
from provision.resolve.wheels import get_conda_distributions
from provision.utils.errors import RefusedError
from provision.utils.versions import parse_version

Conda = tuple[CondaPackage, ...]
Wheels = tuple[Wheel, ...]


def reconcile_packages(
    conda: Conda,
    wheels: Wheels,
    requirements: Iterable[str],
    solve_conda: Callable[[Sequence[str]], Conda],
    solve_wheels: Callable[[dict[str, str]], Wheels],
) -> tuple[Conda, Wheels]:
    """`conda` and `wheels` were solved apart. `solve_conda` takes bounds, and `solve_wheels` what conda provides."""
    try:
        return conda, solve_wheels(get_conda_distributions(conda))
    except RefusedError as error:
        clash = error
    alone = {wheel.name: parse_version(wheel.version) for wheel in wheels}
    shared = {name: package for package in conda for name in get_conda_distributions([package]) if name in alone}
    requested_bounds = list(_get_requested_bounds(shared, requirements))
    # Transitive bounds are unavailable here; the version that uv selected, or an older one, usually satisfies them.
    for bounds in (
        requested_bounds,
        [*requested_bounds, *(f"{package.name} <={alone[name].public}" for name, package in shared.items())],
    ):
        with suppress(RefusedError):
            bounded = solve_conda(bounds)
            return bounded, solve_wheels(get_conda_distributions(bounded))
    differing = (
        conda_package for name, conda_package in shared.items() if parse_version(conda_package.version) != alone[name]
    )
    brought = ", ".join(f"{conda_package.name} {conda_package.version}" for conda_package in differing)
    message = f"the conda packages bring {brought}, and have no version that the wheels accept:\n{clash.message}"
    raise RefusedError(message, "move the conda package that needs it to `pypi`, or loosen the requirement")


def _get_requested_bounds(shared: dict[str, CondaPackage], requirements: Iterable[str]) -> Iterator[str]:
    for requirement in map(Requirement, requirements):
        if not requirement.marker and (package := shared.get(canonicalize_name(requirement.name))):
            yield from (f"{package.name} {clause}" for clause in requirement.specifier if clause.operator != "===")
