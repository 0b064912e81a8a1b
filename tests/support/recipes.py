"""Planning and locking a recipe that is given as text."""

from pathlib import Path

from provision.compat.plan import create_plan
from provision.compat.request import Assumptions, make_stack_request
from provision.recipe.parse import parse_recipe
from provision.resolve.recipe import ResolveOptions, resolve_recipe
from provision.utils.events import ignore_event


def make_request(text, platform="linux-64"):
    return make_stack_request(
        platform, parse_recipe(text, Path("provision.toml")).get_platform_spec(platform), Assumptions()
    )


def plan_recipe(text, platform="linux-64"):
    return create_plan([make_request(text, platform)])


def lock_recipe(text, *platforms, listener=ignore_event, **options):
    resolve_options = ResolveOptions(platforms=platforms or ("linux-64",), **options)
    return resolve_recipe(parse_recipe(text, Path("provision.toml")), resolve_options, listener)


def get_locked_versions(locked):
    """Of one platform's conda packages and wheels, by name."""
    return {package.name: package.version for package in (*locked.conda, *locked.wheels)}
