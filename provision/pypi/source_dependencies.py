"""Resolves requirements that may include sdist-only packages, without running any of their code."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from provision.compat import rules
from provision.compat.properties import PYPI, TORCH_FAMILY
from provision.lock.packages import Wheel
from provision.pypi.indexes import Indexes
from provision.pypi.project import read_project
from provision.pypi.sdist import SdistRequest, pin_sdist, unpack_sdist
from provision.pypi.solve import MissingMetadataError, MissingWheelsError, WheelRequest, solve_wheels
from provision.pypi.urls import has_wheel
from provision.pypi.uv import get_target_arguments
from provision.utils.errors import RefusedError
from provision.utils.events import ignore_event
from provision.utils.threads import open_thread_pool

_MAX_SOLVES = 100
NEWEST_GLIBC = "2.39"


class SdistsRequiredError(RefusedError):
    """The solution needs the sdists `versions`, by name, which are not among the request's `sdists`."""

    def __init__(self, versions: dict[str, str]) -> None:
        super().__init__(f"`{min(versions)}` has only an sdist", "list it under `[extensions]`")
        self.versions = versions


def solve_with_sdists(request: WheelRequest, indexes: Indexes) -> tuple[Wheel, ...]:
    """Return the wheels of the solution, or raise SdistsRequiredError.

    A wheels-only solve would backtrack silently to releases that predate an sdist-only dependency.
    """
    binary_only = frozenset((*TORCH_FAMILY, *request.package_indexes))
    for _ in range(_MAX_SOLVES):
        try:
            return solve_wheels(replace(request, binary_only=binary_only), indexes)
        except MissingMetadataError as error:
            release = error.name, error.version
            if release in request.sdist_metadata:
                raise
            requirements = _read_requirements(*release, request, indexes)
            request = replace(request, sdist_metadata=request.sdist_metadata | {release: requirements})
        except MissingWheelsError as error:
            # A release with wheels for another Python, such as an old numpy, is not meant to be built.
            if not (names := _filter_binary_releases(error.versions, request, indexes)):
                if not request.accepts_sdists:
                    raise SdistsRequiredError(error.versions) from None
                request = replace(request, sdists=request.sdists | error.versions)
            elif request.strict:
                raise
            binary_only |= names
    message = f"the requirements did not resolve within the limit of {_MAX_SOLVES} solves"
    raise RefusedError(message, "pin the packages that have only sdists")


def _read_requirements(name: str, version: str, request: WheelRequest, indexes: Indexes) -> tuple[str, ...]:
    sdist_request = SdistRequest(
        name=name, specifier=f"=={version}", index=PYPI, python=request.python, offline=request.offline
    )
    _, sdist = pin_sdist(sdist_request, indexes, ignore_event)
    with tempfile.TemporaryDirectory() as temp_directory:
        root = unpack_sdist(sdist_request, sdist, Path(temp_directory), indexes, ignore_event)
        return read_project(root, shown=sdist.file).requires


def _filter_binary_releases(versions: dict[str, str], request: WheelRequest, indexes: Indexes) -> set[str]:
    """The names of the releases that have a wheel for this platform and any Python."""
    targets = [
        [*get_target_arguments(request.platform, python, NEWEST_GLIBC), *(["--offline"] if request.offline else [])]
        for python in rules.load_parts()["python"].versions
    ]
    with open_thread_pool(8) as workers:
        futures = [
            (name, workers.submit(has_wheel, f"{name}=={version}", target, indexes))
            for name, version in versions.items()
            for target in targets
        ]
        return {name for name, future in futures if future.result()}
