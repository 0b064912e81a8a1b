"""`init`, `export` and `pack`."""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from provision import api
from provision.cli.options import EnvironmentOption, GpusOption, JsonOption, RecipeArgument
from provision.cli.output import print_json
from provision.cli.progress import show_progress

_FORMATS = ("conda-lock", "explicit", "pylock", "dockerfile")
_HEADINGS = {"moved": "Moved", "changed": "Changed", "dropped": "Dropped", "check": "For you to check"}
_Platform = Annotated[str | None, typer.Option("--platform", metavar="NAME", help="Only this platform of the lock.")]
_Locked = Annotated[bool, typer.Option("--locked", help="Refuse a missing or stale lock.")]


def init(
    source: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="PATH", help="A repository, environment.yml, requirements.txt or pyproject.toml."
        ),
    ] = None,
    torch: Annotated[str | None, typer.Option("--torch", metavar="VERSION", help="Like 2.9, or `none`.")] = None,
    cuda: Annotated[str | None, typer.Option("--cuda", metavar="VERSION", help="Like 12.8.")] = None,
    packages: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="NAME", help="A package, extension or CUDA library to add. Repeatable."),
    ] = None,
    gpus: GpusOption = None,
    keep_pins: Annotated[
        bool, typer.Option("--keep-pins", help="Report a conflict instead of moving the stack.")
    ] = False,
    offline: Annotated[bool, typer.Option("--offline", help="Do not ask PyPI which packages have wheels.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write provision.toml for this machine."""

    with show_progress() as listener:
        result = api.init(
            source,
            torch=torch,
            cuda=cuda,
            packages=packages or (),
            gpus=gpus or (),
            keep_pins=keep_pins,
            offline=offline,
            listener=listener,
        )
    if as_json:
        print_json(result)
        return
    _print_notes(result.notes)
    if not result.plan.ok:
        print(f"Wrote {result.path}, but its stack cannot work here as it stands:")
        for conflict in result.plan.conflicts:
            print(f"  {conflict.message}\n    fix: {conflict.fix}")
        return
    (choice,) = result.plan.platforms.values()
    torch_part = f", torch {choice.torch}+{choice.torch_variant}" if choice.torch else ""
    print(f"Wrote {result.path}: CUDA {choice.cuda}, {choice.compiler}, Python {choice.python}{torch_part}")
    print("Next: `provision create`")


def export(
    recipe: RecipeArgument = None,
    *,
    format_name: Annotated[
        str, typer.Option("--format", metavar="NAME", help=", ".join(_FORMATS), autocompletion=lambda: list(_FORMATS))
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="PATH", help="Default: standard output.")
    ] = None,
    platform: _Platform = None,
    gpus: GpusOption = None,
    locked: _Locked = False,
    environment: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the lock in another tool's format."""

    path = None if str(output) in ("-", "/dev/stdout") else output
    with show_progress() as listener:
        result = api.export(
            recipe,
            format=format_name,
            output=path,
            platform=platform,
            gpus=gpus or (),
            locked=locked,
            environment=environment,
            listener=listener,
        )
    if as_json:
        print_json(result)
    elif path:
        print(f"Wrote {path} for {', '.join(result.platforms)}. It does not carry:")
        print("\n".join(f"  {omission}" for omission in result.not_carried))
    else:
        sys.stdout.write(result.text)


def pack(
    recipe: RecipeArgument = None,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The pack to write.")],
    gpus: GpusOption = None,
    platform: _Platform = None,
    locked: _Locked = False,
    environment: EnvironmentOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one file that installs without a network."""

    with show_progress() as listener:
        result = api.pack(
            recipe,
            output=output,
            gpus=gpus or (),
            platform=platform,
            locked=locked,
            environment=environment,
            listener=listener,
        )
    if as_json:
        print_json(result)
        return
    parts = [f"{result.conda_packages} conda packages", f"{result.wheels} wheels", *result.extensions]
    machines = result.platform + (f", GPU {', '.join(result.gpus)}" if result.gpus else "")
    print(f"Wrote {result.path}, {result.size / 1e6:,.0f} MB: {', '.join(parts)}; for {machines}")
    print(f"Install it: `provision create --from-pack {result.path}`")


def _print_notes(notes: Sequence["api.Note"]) -> None:
    """Each reason once, with its entries under it."""
    for action, heading in _HEADINGS.items():
        entries: dict[str, list[str]] = {}
        for note in notes:
            if note.action == action:
                entries.setdefault(note.detail, []).append(note.entry)
        if not entries:
            continue
        print(f"{heading}:")
        for detail, listed in entries.items():
            wrapping = textwrap.TextWrapper(100, "  ", "  ", break_long_words=False, break_on_hyphens=False)
            print(f"{wrapping.fill(', '.join(listed))}\n      {detail}")
        print()
