"""Registers the commands, and converts errors to messages and exit statuses."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

import typer
import typer.core

from provision import __version__, api

# Command name -> module in `commands` and function name.
COMMANDS = {
    "create": "environment.create",
    "plan": "stack.plan",
    "lock": "stack.lock",
    "verify": "environment.verify",
    "run": "environment.run",
    "shell": "environment.shell",
    "build": "build.build",
    "doctor": "diagnose.doctor",
    "explain": "diagnose.explain",
    "init": "convert.init",
    "export": "convert.export",
    "pack": "convert.pack",
    "list": "stack.list_recipes",
    "add": "packages.add",
    "remove": "packages.remove",
    "tree": "packages.tree",
    "cache info": "build.cache_info",
    "cache push": "build.cache_push",
    "cache prune": "build.cache_prune",
}
INTERRUPTED = 130


def run_app(arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log's evidence may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    provision_arguments = list(arguments[: _count_provision_arguments(arguments)])
    try:
        return _invoke_app(
            [
                *(argument for argument in provision_arguments if argument != "--debug"),
                *_mark_program(arguments[len(provision_arguments) :]),
            ]
        )
    except BrokenPipeError:  # the pipe was closed, as by `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        from provision.cli.output import print_error

        if "--debug" in provision_arguments:
            import traceback

            sys.stderr.write(api.redact_secrets(traceback.format_exc()))
        known = _convert_error(error)
        print_error(known, as_json="--json" in provision_arguments)
        return known.exit_status


def build_app(only: str | None = None) -> typer.Typer:
    """Typer inspects every registered signature at start-up, so `only` restricts it to the invoked command."""
    app, cache_group = _create_group(), _create_group()
    app.callback(help="CUDA build environments whose parts fit: chosen together, locked, installed and proved.")(
        _declare_global_options
    )
    invoked_commands = [name for name in COMMANDS if name.split()[0] == only] or COMMANDS
    for name in invoked_commands:
        module, function = COMMANDS[name].split(".")
        command = getattr(importlib.import_module(f"provision.cli.commands.{module}"), function)
        settings = {"allow_interspersed_args": name != "run"}
        (cache_group if " " in name else app).command(name.split()[-1], context_settings=settings)(command)
    app.add_typer(cache_group, name="cache", help="Show, prune or share the caches.")
    return app


def _invoke_app(arguments: list[str]) -> int:
    _skip_trivial_validation()
    try:
        build_app(arguments[0] if arguments else None)(arguments, prog_name="provision")
    except SystemExit as result:
        return result.code if isinstance(result.code, int) else int(result.code is not None)
    return 0


@cache
def _skip_trivial_validation() -> None:
    """Typer loads pydantic, a third of the start-up time, even for a value that is absent or is plain text."""
    for parameter_type in (typer.core.TyperOption, typer.core.TyperArgument):

        def process_value(
            parameter: Any, context: Any, value: Any, validate: Any = parameter_type.process_value
        ) -> Any:
            if value in (None, ()) and not parameter.required:
                return None
            annotation = parameter.type_descriptor.annotation
            if value and annotation in (str, list[str]) and not parameter.callback:
                return annotation(value)
            return validate(parameter, context, value)

        parameter_type.process_value = process_value  # type: ignore[method-assign, assignment]


def _create_group() -> typer.Typer:
    return typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"provision {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")] = False,
) -> None:
    """`run_app` has already removed `--debug` from the arguments."""


def _count_provision_arguments(arguments: Sequence[str]) -> int:
    """Arguments after `run` or `--` may belong to another program."""
    command = next((index for index, argument in enumerate(arguments) if not argument.startswith("-")), len(arguments))
    if list(arguments[command : command + 1]) == ["run"]:
        return command
    return arguments.index("--") if "--" in arguments else len(arguments)


def _mark_program(arguments: Sequence[str]) -> list[str]:
    """Typer drops the `--` of `run -- COMMAND`, which means that COMMAND is not a task."""
    index = 1
    while index < len(arguments) and arguments[index].startswith("-") and arguments[index] != "--":
        index += 2 if arguments[index] in ("--prefix", "--environment") else 1
    is_program = list(arguments[:1]) == ["run"] and list(arguments[index : index + 1]) == ["--"]
    return ["run", "--program", *arguments[1:]] if is_program else list(arguments)


def _convert_error(error: Exception) -> "api.ProvisionError":
    if isinstance(error, api.ProvisionError):
        return error
    if isinstance(error, OSError):
        file_suffix = f": `{error.filename}`" if error.filename else ""
        return api.ResourceError(f"{error.strerror or error}{file_suffix}", "check free space and permissions there")
    return api.ProvisionError(
        f"unexpected {type(error).__name__}: {error}", "this is a bug: report it with `--debug`'s output"
    )
