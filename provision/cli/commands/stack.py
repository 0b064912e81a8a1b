"""`plan`, `lock` and `list`."""

from typing import Annotated

import typer

from provision import api
from provision.cli.options import (
    EnvironmentOption,
    GpusOption,
    JsonOption,
    OfflineOption,
    RecipeArgument,
    RecipesArgument,
)
from provision.cli.output import exit_on_failure, print_changes, print_error, print_json
from provision.cli.progress import show_progress


def plan(
    recipe: RecipeArgument = None,
    gpus: GpusOption = None,
    environment: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the stack that would be chosen, and why. No network."""

    result = api.plan(recipe, gpus=gpus or (), environment=environment)
    if as_json:
        print_json(result)
    else:
        if result.conflicts:
            print_error(api.ConflictError(result.conflicts))
        for platform, choice in result.platforms.items():
            _print_choice(platform, choice)
    exit_on_failure(result.ok)


def lock(
    recipes: RecipesArgument = None,
    all_recipes: Annotated[bool, typer.Option("--all", help="Every recipe here and in ./recipes.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Only say whether each lock is current. No network.")] = False,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Drop all pins and machine assumptions.")] = False,
    packages: Annotated[
        list[str] | None, typer.Option("--upgrade-package", metavar="NAME", help="Drop this package's pin.")
    ] = None,
    exclude_newer: Annotated[
        str | None, typer.Option("--exclude-newer", metavar="DATE", help="Take nothing published after this date.")
    ] = None,
    gpus: GpusOption = None,
    environment: EnvironmentOption = None,
    offline: OfflineOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write or check lockfiles, for all target platforms."""

    with show_progress() as listener:
        result = api.lock(
            *recipes or (),
            all_recipes=all_recipes,
            check=check,
            upgrade=upgrade,
            upgrade_packages=packages or (),
            exclude_newer=exclude_newer,
            gpus=gpus or (),
            environment=environment,
            offline=offline,
            listener=listener,
        )
    if as_json:
        print_json(result)
    for outcome in () if as_json else result.locks:
        _print_outcome(outcome)
    exit_on_failure(result.ok)


def list_recipes(as_json: JsonOption = False) -> None:
    """List the built-in recipes, and whether each fits this machine."""

    recipes = api.list_recipes()
    if as_json:
        print_json({"recipes": recipes})
        return
    width = max(len(recipe.name) for recipe in recipes)
    for recipe in recipes:
        fit = "fits" if recipe.fits else "no"
        print(f"{recipe.name:{width}}  {fit:4}  {'locked' if recipe.locked else 'unlocked':8}  {recipe.description}")
        if recipe.reason:
            print(f"{'':{width}}  {recipe.reason}")


def _print_choice(platform: str, choice: "api.Choice") -> None:
    if not choice.cuda:
        return
    print(f"{platform}: {'the nearest stack that works' if choice.status == 'known bad' else choice.status}")
    parts = {
        "python": choice.python,
        "cuda": choice.cuda,
        "cuda_channel": choice.cuda_channel,
        "compiler": choice.compiler,
        "cuda_compiler": choice.cuda_compiler,
        "torch": choice.torch and f"{choice.torch}+{choice.torch_variant}",
        "torch_index": choice.torch_index,
    }
    for part, value in parts.items():
        if value:
            print(f"  {part.replace('_', '-'):13}  {value:12}  {choice.reasons.get(part, '')}".rstrip())
    for label, argv in (("gpus", choice.architectures), ("flags", choice.cuda_flags), ("bounds", choice.bounds)):
        if argv:
            print(f"  {label:13}  {' '.join(argv)}")
    for unverified_reason in choice.unverified:
        print(f"  unverified: {unverified_reason}")


def _print_outcome(outcome: "api.LockOutcome") -> None:
    if outcome.status == "stale":
        print(f"{outcome.path} is stale: {outcome.reason}; run `provision lock {outcome.recipe}`")
    elif outcome.status != "skipped":
        print(f"wrote {outcome.path}" if outcome.status == "written" else f"{outcome.path} is {outcome.status}")
    print_changes(outcome.changes)
