"""`add`, `remove` and `tree`."""

from typing import Annotated

import typer

from provision import api
from provision.cli.options import EnvironmentOption, JsonOption, PrefixOption
from provision.cli.output import print_changes, print_json
from provision.cli.progress import show_progress


def add(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="A requirement, git URL, path or CUDA library.")
    ],
    conda: Annotated[bool, typer.Option("--conda", help="They are conda packages.")] = False,
    environment: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add packages to the recipe, then lock and install."""
    with show_progress() as listener:
        result = api.add(names, conda=conda, environment=environment, listener=listener)
    _print_edited(result, as_json=as_json)


def remove(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", show_default=False)] = None,
    prefix: PrefixOption = None,
    environment: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove packages from the recipe; with no NAME, delete the environment."""
    if names and prefix:
        raise api.InputError("`remove NAME` changes the project's own environment", "leave out `--prefix`")
    if names:
        with show_progress() as listener:
            result = api.remove_dependencies(names, environment=environment, listener=listener)
        _print_edited(result, as_json=as_json)
        return
    with show_progress() as listener:
        removed = api.remove(prefix=prefix, environment=environment, listener=listener)
    print_json({"ok": True, "prefix": removed}) if as_json else print(f"Removed {removed}")


def tree(
    name: Annotated[str | None, typer.Argument(help="Start from this package.", show_default=False)] = None,
    invert: Annotated[bool, typer.Option("--invert", help="Show what requires each package.")] = False,
    prefix: PrefixOption = None,
    environment: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the locked packages, and why each is there."""
    result = api.tree(name, invert=invert, prefix=prefix, environment=environment)
    if as_json:
        print_json(result)
        return
    expanded: set[str] = set()

    def print_node(key: str, depth: int) -> None:
        node = result.packages[key]
        children = node.required_by if invert else node.requires
        details = [node.kind != "wheel" and node.kind, (invert or not depth) and node.reason]
        details.append(bool(children) and key in expanded and "see above")
        suffix = ", ".join(detail for detail in details if isinstance(detail, str))
        print("  " * depth + " ".join(filter(None, (node.name, node.version, suffix and f"({suffix})"))))
        if key not in expanded:
            expanded.add(key)
            for child in children:
                print_node(child, depth + 1)

    for root in result.roots:
        print_node(root, 0)


def _print_edited(result: "api.Edited", *, as_json: bool) -> None:
    if as_json:
        print_json(result)
        return
    for edit in result.edits:
        print(f"{result.recipe}: {edit}")
    print_changes(result.changes)
