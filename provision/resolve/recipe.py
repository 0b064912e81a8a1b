"""A recipe's lock, for all of its platforms."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import msgspec
from msgspec.structs import replace

from provision.compat.check import check_compatibility
from provision.compat.plan import ConflictError, select_compatible_stack
from provision.compat.previous import select_nearest_stack
from provision.compat.projects import NEWEST_VERSION
from provision.compat.request import Assumptions, StackRequest, make_stack_request
from provision.compat.stack import Stack
from provision.compat.upgrade import limit_torch_by_date
from provision.conda.solve import CondaSolver
from provision.lock.extension import LockedExtension
from provision.lock.model import FORMAT, Lock, PlatformLock
from provision.pypi.source_dependencies import SdistsRequiredError
from provision.recipe.model import PlatformSpec, Recipe
from provision.recipe.values import parse_cutoff_date
from provision.resolve.extensions import PinOptions, format_project_requirement, pin_extensions
from provision.resolve.linked_wheels import LinkedWheels
from provision.resolve.platform import NewerTorchError, SolveOptions, make_solver_request, resolve_platform
from provision.resolve.steering import list_older_pythons, steer_request
from provision.utils.errors import InputError, RefusedError
from provision.utils.events import Listener, Notice, report_step


class ResolveOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What a lock is made from, besides the recipe. `upgrade` names packages whose pins in `previous` may move."""

    platforms: tuple[str, ...]
    assumed: Assumptions = Assumptions()
    previous: Lock | None = None
    upgrade: frozenset[str] = frozenset()
    exclude_newer: str | None = None
    offline: bool = False


def resolve_recipe(
    recipe: Recipe, resolve_options: ResolveOptions, listener: Listener, solver: CondaSolver | None = None
) -> Lock:
    requests = {
        name: make_stack_request(name, recipe.get_platform_spec(name), resolve_options.assumed)
        for name in resolve_options.platforms
    }
    if resolve_options.exclude_newer:
        date = parse_cutoff_date(resolve_options.exclude_newer).date().isoformat()
        requests = {name: limit_torch_by_date(request, date) for name, request in requests.items()}
    for request in requests.values():  # before the network is touched
        _select_stack(request, resolve_options)
    solver = solver or CondaSolver(offline=resolve_options.offline)
    platforms = {}
    extensions: dict[str, tuple[LockedExtension, ...]] = {}
    for name, request in requests.items():
        with report_step(listener, f"Locking {recipe.name} for {name}"):
            pinned = (*chain(*extensions.values()), *_get_pinned_extensions(resolve_options, name))
            resolve = partial(
                _resolve_request,
                recipe=recipe,
                resolve_options=resolve_options,
                pinned=pinned,
                solver=solver,
                listener=listener,
            )
            platforms[name], locked_extensions = _resolve_on_newest_python(request, resolve_options, resolve, listener)
            if locked_extensions:
                extensions[name] = locked_extensions
        for unverified_reason in check_compatibility(platforms[name].stack).unverified:
            listener(Notice(text=f"unverified: {unverified_reason}"))
    return Lock(
        format=FORMAT,
        recipe_digest=recipe.compute_digest(),
        exclude_newer=resolve_options.exclude_newer,
        assumed=resolve_options.assumed,
        platforms=platforms,
        extensions=extensions,
    )


def _select_stack(request: StackRequest, resolve_options: ResolveOptions) -> Stack:
    previous = resolve_options.previous.platforms.get(request.platform) if resolve_options.previous else None
    return select_nearest_stack(previous.stack if previous else None, request, resolve_options.upgrade)


def _resolve_on_newest_python[T](
    request: StackRequest, resolve_options: ResolveOptions, resolve: Callable[[StackRequest], T], listener: Listener
) -> T:
    """Where the recipe leaves Python open, try older versions if the packages do not exist for the selected one."""
    try:
        return resolve(request)
    except ConflictError:
        raise
    except RefusedError:
        stack = _select_stack(request, resolve_options)
        for python in list_older_pythons(request, stack):
            with suppress(RefusedError):
                result = resolve(replace(request, stack=replace(request.stack, python=python)))
                listener(Notice(text=f"using Python {python}: the dependencies do not resolve for {stack.python}"))
                return result
        raise


def _resolve_request(
    request: StackRequest,
    *,
    recipe: Recipe,
    resolve_options: ResolveOptions,
    pinned: tuple[LockedExtension, ...],
    solver: CondaSolver,
    listener: Listener,
) -> tuple[PlatformLock, tuple[LockedExtension, ...]]:
    platform_spec, stack = recipe.get_platform_spec(request.platform), _select_stack(request, resolve_options)
    cutoff = parse_cutoff_date(resolve_options.exclude_newer) if resolve_options.exclude_newer else None
    previous = resolve_options.previous.platforms.get(request.platform) if resolve_options.previous else None
    solve_options = SolveOptions(
        previous=previous,
        upgrade=resolve_options.upgrade,
        exclude_newer=cutoff,
        offline=resolve_options.offline,
        preferred_sdists={pin.name: pin.version for pin in reversed(pinned) if pin.implicit and pin.version},
    )
    provided = {extension.name: NEWEST_VERSION for extension in platform_spec.extensions}
    wheel_request = replace(make_solver_request(stack, platform_spec, solve_options), provided=provided)
    request, newest_bounds = steer_request(request, stack, platform_spec, wheel_request)
    solve_options = replace(solve_options, newest_bounds=newest_bounds)
    stack = _select_stack(request, resolve_options)
    pin_options = PinOptions(
        recipe=recipe, stack=stack, previous=pinned, exclude_newer=cutoff, offline=resolve_options.offline
    )
    while True:  # each round adds an sdist; the next one adds that sdist's build requirements
        extensions = pin_extensions(pin_options, listener)
        # Rules about projects depend on their versions, which only the sources state.
        if extensions:
            projects = (*platform_spec.stack.projects, *map(format_project_requirement, extensions))
            request = replace(request, stack=replace(request.stack, projects=projects))
            stack = _select_stack(request, resolve_options)
        if replace(stack, projects=()) != replace(pin_options.stack, projects=()):
            extensions = pin_extensions(replace(pin_options, stack=stack, previous=extensions), listener)
        try:
            linked_wheels = LinkedWheels(recipe, stack, listener, offline=resolve_options.offline)
            return _resolve_stack(
                stack, request, platform_spec, solver, solve_options, extensions, linked_wheels
            ), extensions
        except SdistsRequiredError as error:
            if error.versions.keys() <= pin_options.sdists.keys():
                raise
            sdists = pin_options.sdists | error.versions
            pin_options = replace(pin_options, stack=stack, previous=(*extensions, *pinned), sdists=sdists)


def _get_pinned_extensions(resolve_options: ResolveOptions, platform: str) -> list[LockedExtension]:
    earlier = resolve_options.previous.extensions if resolve_options.previous else {}
    pins = chain(earlier.get(platform, ()), *earlier.values())
    return [pin for pin in pins if resolve_options.upgrade.isdisjoint((pin.name, pin.entry))]


def _resolve_stack(
    stack: Stack,
    request: StackRequest,
    platform_spec: PlatformSpec,
    solver: CondaSolver,
    solve_options: SolveOptions,
    extensions: Sequence[LockedExtension],
    linked_wheels: LinkedWheels,
) -> PlatformLock:
    try:
        return resolve_platform(stack, platform_spec, solver, solve_options, extensions, linked_wheels)
    except NewerTorchError as error:
        if request.stack.torch_variant:
            raise InputError(f"PyPI's torch {stack.torch} is {error.variant}", "leave the variant out") from None
        stack = select_compatible_stack(replace(request, stack=replace(request.stack, torch_variant=error.variant)))
        return resolve_platform(
            replace(stack, torch_on_pypi=True), platform_spec, solver, solve_options, extensions, linked_wheels
        )
