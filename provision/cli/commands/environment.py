"""`create`, `verify`, `run`, `shell` and `remove`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from provision import api
from provision.cli.options import EnvironmentOption, GpusOption, JsonOption, OfflineOption, PrefixOption, RecipeArgument
from provision.cli.output import exit_on_failure, print_checks, print_json
from provision.cli.progress import make_line_listener, show_progress
from provision.standalone.activate import DEFAULT_PREFIX

_NoSyncOption = Annotated[bool, typer.Option("--no-sync", help="Do not update an outdated environment first.")]


def create(
    recipe: RecipeArgument = None,
    prefix: PrefixOption = None,
    environment: EnvironmentOption = None,
    gpus: GpusOption = None,
    locked: Annotated[bool, typer.Option("--locked", help="Refuse a missing or stale lock.")] = False,
    offline: OfflineOption = False,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Do not compile and run the probes.")] = False,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="First write provision.toml from this repository.")
    ] = None,
    pack: Annotated[Path | None, typer.Option("--from-pack", metavar="FILE", help="Install from a pack.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Lock if needed, install, build and verify an environment."""
    if pack and (recipe or source or environment):
        raise api.InputError("`--from-pack` takes no recipe: the pack holds its own", "leave out one or the other")
    with show_progress() as listener:
        if pack:
            created = api.create_from_pack(
                pack, prefix=prefix, gpus=gpus or (), verify=not no_verify, listener=listener
            )
        else:
            created = api.create(
                recipe,
                source=source,
                environment=environment,
                prefix=prefix,
                gpus=gpus or (),
                locked=locked,
                offline=offline,
                verify=not no_verify,
                listener=listener,
            )
    print_json(created) if as_json else _print_created(created)
    exit_on_failure(created.ok)


def verify(
    prefix: PrefixOption = None,
    environment: EnvironmentOption = None,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Fail unless probes ran on a GPU.")] = False,
    bundle: Annotated[
        Path | None, typer.Option("--bundle", metavar="DIR", help="Also write the probes, to run on another machine.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the environment's files, then compile and run the probes."""

    with show_progress() as listener:
        report = api.verify(
            prefix=prefix, environment=environment, require_gpu=require_gpu, bundle=bundle, listener=listener
        )
    if as_json:
        print_json(report)
    else:
        print_checks(report.checks)
        print(f"\nProved: {_summarize_report(report)}")
        if bundle:
            print(f"Copy `{bundle}` to a GPU machine, and run `python3 run.py` in it.")
    exit_on_failure(report.ok)


def run(
    command: Annotated[list[str], typer.Argument(metavar="TASK | -- COMMAND...", show_default=False)],
    prefix: PrefixOption = None,
    environment: EnvironmentOption = None,
    no_sync: _NoSyncOption = False,
    is_program: Annotated[bool, typer.Option("--program", hidden=True)] = False,
) -> None:
    """Run a task or a command in the environment."""

    _exit_with_status(
        api.run(
            command,
            prefix=prefix,
            environment=environment,
            tasks=not is_program,
            sync=not no_sync,
            listener=make_line_listener(),
        )
    )


def shell(prefix: PrefixOption = None, environment: EnvironmentOption = None, no_sync: _NoSyncOption = False) -> None:
    """Start your shell in the environment."""

    _exit_with_status(
        api.shell(prefix=prefix, environment=environment, sync=not no_sync, listener=make_line_listener())
    )


def _exit_with_status(status: int) -> None:
    """Report termination by a signal as a shell does: 128 plus the signal number."""
    raise typer.Exit(128 - status if status < 0 else status)


def _print_created(created: "api.Created") -> None:
    stack, is_default_prefix = created.stack, created.prefix == os.path.realpath(DEFAULT_PREFIX)
    displayed_prefix = DEFAULT_PREFIX if is_default_prefix else created.prefix
    parts = [f"CUDA {stack.cuda}", stack.compiler, f"Python {stack.python}"]
    parts += [f"{stack.cuda_compiler} for CUDA"] if stack.cuda_compiler != "nvcc" else []
    parts += [f"torch {stack.torch}+{stack.torch_variant}"] if stack.torch else []
    summary = f"{', '.join(map(str, (*parts, *created.extensions)))}; for GPU {', '.join(stack.architectures)}"
    if created.changed:
        print_checks(created.checks)
        print(f"\nInstalled in {displayed_prefix}: {summary}")
        print(f"Proved: {_summarize_report(created)}")
    else:
        print(f"Nothing to do in {displayed_prefix}: {summary}")
    if created.ok:
        option, script = (
            "" if is_default_prefix else f" --prefix {displayed_prefix}",
            os.path.join(displayed_prefix, "activate"),
        )
        by_hand = f"{script}.bat" if os.name == "nt" else f". {script}.sh"
        print(f"Use it: `provision run{option} -- COMMAND`, `provision shell{option}` or `{by_hand}`")


def _summarize_report(report: "api.Report") -> str:
    failed = [check.name for check in report.checks if check.status == "failed"]
    not_run = sum(check.code == "compiled-not-run" for check in report.checks)
    ran = sum(check.code == "ran-on-gpu" for check in report.checks)
    summary_lines = [
        *([f"FAILED: {', '.join(failed)}"] if failed else []),
        *([f"{ran} probes gave the right values on a GPU"] if ran else []),
        *([f"{not_run} probes compiled, not run"] if not_run else []),
    ]
    return "; ".join(summary_lines) or "nothing, since no probe was compiled"
