"""The request for one platform's stack: the recipe's constraints and the target machines."""

import re

import msgspec

from provision.compat.binary_packages import find_required_cuda
from provision.recipe.model import Extension, PlatformSpec, StackSpec
from provision.utils.versions import parse_version


class Assumptions(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Values detected on a machine for the `[target]` keys that a recipe leaves unset."""

    driver: str | None = None
    gpus: tuple[str, ...] = ()
    glibc: str | None = None


class StackRequest(msgspec.Struct, frozen=True, kw_only=True):
    platform: str
    stack: StackSpec = StackSpec()
    gpus: tuple[str, ...] = ()
    driver: str | None = None
    glibc: str | None = None
    packages: tuple[str, ...] = ()


def make_stack_request(platform: str, platform_spec: PlatformSpec, assumed: Assumptions) -> StackRequest:
    projects = (*platform_spec.stack.projects, *map(_format_project_requirement, platform_spec.extensions))
    return StackRequest(
        platform=platform,
        stack=msgspec.structs.replace(platform_spec.stack, projects=projects),
        gpus=platform_spec.gpus or assumed.gpus,
        driver=platform_spec.driver or assumed.driver,
        glibc=min(filter(None, (platform_spec.glibc, assumed.glibc)), key=parse_version, default=None)
        if platform.startswith("linux")
        else None,
        packages=tuple(
            package
            for package in platform_spec.pypi
            if ";" not in package and (re.search("[<>=@]", package) or find_required_cuda(package))
        ),
    )


def _format_project_requirement(extension: Extension) -> str:
    if tag := re.fullmatch(r"[vV]?([0-9]+(\.[0-9]+)+)", extension.rev or ""):
        return f"{extension.name}=={tag[1]}"
    return extension.name + (extension.version or "")
