"""`doctor` and `explain`."""

import sys
from typing import Annotated

import typer

from provision import api
from provision.cli.options import GpusOption, JsonOption
from provision.cli.output import exit_on_failure, print_checks, print_json
from provision.cli.progress import show_progress


def doctor(
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Python, or its environment. Default: the one on PATH.")
    ] = None,
    gpus: GpusOption = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also compile against CUB, Thrust, torch and the libraries.")
    ] = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long a tool may take to answer.")] = 20,
    as_json: JsonOption = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a table for a bug report, without names.")
    ] = False,
) -> None:
    """Validate this machine as it is, by compiling and running kernels."""

    if as_json and markdown:
        raise api.InputError("`--json` and `--markdown` exclude each other", "give one of them")
    with show_progress() as listener:
        diagnosis = api.doctor(python, gpus or (), deep, listener, timeout)
    if as_json:
        print_json(diagnosis)
    elif markdown:
        print(api.format_markdown(diagnosis))
    else:
        print_checks(diagnosis.checks)
        print(f"\n{diagnosis.summary}")
    exit_on_failure(diagnosis.ok)


def explain(
    log: Annotated[str, typer.Argument(metavar="FILE", help="A log, or - for standard input.", show_default=False)],
    as_json: JsonOption = False,
) -> None:
    """Name the cause of a failed build or import from its log."""

    if log == "-" and sys.stdin is None:
        raise api.InputError("standard input is closed", "pipe the log in, or name its file")
    causes = api.explain_stream(sys.stdin.buffer, "standard input") if log == "-" else api.explain(log)
    if as_json:
        print_json({"causes": causes})
        return
    for number, cause in enumerate(causes):
        evidence = cause.evidence.replace("\n", "\n    ")
        print(
            "\n" * (number > 0) + f"{cause.kind}: {cause.message}\n  line {cause.line}: {evidence}\n  fix: {cause.fix}"
        )
    if not causes:
        print("No known fault of the environment shows in this log. If the build failed, start from its first error.")
