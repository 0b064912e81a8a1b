"""`build` and `cache`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from provision import api
from provision.cli.options import EnvironmentOption, JsonOption, PrefixOption
from provision.cli.output import exit_on_failure, print_checks, print_json
from provision.cli.progress import show_progress


def build(
    path: Annotated[Path, typer.Argument(help="The project's directory.")] = Path(),
    wheel: Annotated[
        Path | None, typer.Option("--wheel", metavar="DIR", help="Only write its wheel, into this directory.")
    ] = None,
    editable: Annotated[
        bool | None, typer.Option("--editable/--no-editable", "-e", help="Install it in place.", show_default=False)
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", metavar="NAME=VALUE", help="A variable for the build. Repeatable.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Ignore cached wheels and objects.")] = False,
    all_environments: Annotated[
        bool, typer.Option("--all-environments", help="With --wheel: a portable wheel for each named environment.")
    ] = False,
    prefix: PrefixOption = None,
    environment: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Build a checkout in the environment and install it. Only what changed is compiled."""

    variables = dict(map(_parse_assignment, env or ()))
    if all_environments:
        if not wheel or prefix or environment or editable:
            hint = "give `--wheel DIR`, and leave out `--prefix`, `--environment` and `--editable`"
            raise api.InputError("`--all-environments` only writes wheels, for every environment", hint)
        with show_progress() as listener:
            matrix = api.build_all_environments(path, wheel_dir=wheel, env=variables, force=force, listener=listener)
        width = max(len(cell.environment) for cell in matrix.cells)
        for cell in () if as_json else matrix.cells:
            lines = "\n".join(filter(None, (cell.wheel, cell.error, cell.hint and f"hint: {cell.hint}")))
            print(
                f"{'failed' if cell.error else 'built':8}{cell.environment:{width}}  "
                + lines.replace("\n", "\n" + " " * (width + 10))
            )
        if as_json:
            print_json(matrix)
        exit_on_failure(matrix.ok)
        return
    with show_progress() as listener:
        result = api.build(
            path,
            prefix,
            wheel_dir=wheel,
            editable=editable,
            env=variables,
            force=force,
            environment=environment,
            listener=listener,
        )
    if as_json:
        print_json(result)
        return
    print_checks(result.checks)
    print(result.wheel or f"{result.name} is installed" + ("; nothing had to be compiled" if result.cached else ""))


def cache_info(as_json: JsonOption = False) -> None:
    """Show where the caches are, their sizes, and the built wheels."""

    info = api.cache_info()
    if as_json:
        print_json(info)
        return
    print(info.path)
    for kind, usage in info.caches.items():
        shared = f"  ({_format_size(usage.shared)} shared with environments)" if usage.shared else ""
        print(f"  {kind:<15}{_format_size(usage.size):>12}{shared}")
    for wheel in info.built_wheels:
        print(f"{wheel.file}  for {wheel.architectures}  {_format_size(wheel.size)}")


def cache_prune(
    days: Annotated[float, typer.Option("--days", min=0, help="Keep what was used within this many days.")] = 30,
    everything: Annotated[bool, typer.Option("--all", help="The same as `--days 0`.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete what has not been used for a while. Environments keep working."""

    with show_progress() as listener:
        freed = api.prune_caches(0 if everything else days, listener)
    if as_json:
        print_json({"ok": True, "deleted": freed})
        return
    for kind, size in freed.items():
        if size:
            print(f"  {kind:<15}{_format_size(size):>12}")
    print(f"deleted {_format_size(sum(freed.values()))}")


def cache_push(prefix: PrefixOption = None, environment: EnvironmentOption = None, as_json: JsonOption = False) -> None:
    """Upload the environment's built wheels to PROVISION_SHARED_CACHE."""
    with show_progress() as listener:
        outcomes = api.push_cache(prefix=prefix, environment=environment, listener=listener)
    if as_json:
        print_json({"ok": True, "wheels": outcomes})
        return
    print("\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()) or "the environment has no built wheel")


def _parse_assignment(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", text, re.DOTALL)):
        raise api.InputError(f"`--env`: `{text}` sets no variable", "write it like `--env FAST_MATH=1`")
    return match[1], match[2]


def _format_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
