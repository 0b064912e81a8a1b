"""Using and deleting an environment."""

import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from provision.api._sync import select_prefix, sync_project_environment
from provision.environment.model import DEFAULT_PREFIX, open_environment, resolve_prefix
from provision.standalone.activate import LINK_FILE, PREFIX_VARIABLE, STATE_DIRECTORY
from provision.standalone.project import expand_task
from provision.utils.errors import InputError
from provision.utils.events import Listener, ignore_event


def environment_variables(*, prefix: str | Path | None = None, environment: str | None = None) -> dict[str, str]:
    """This process's variables, with the environment activated."""
    return open_environment(select_prefix(prefix, environment)).get_variables()


def run(
    command: Sequence[str],
    *,
    prefix: str | Path | None = None,
    environment: str | None = None,
    tasks: bool = False,
    sync: bool = True,
    listener: Listener = ignore_event,
) -> int:
    """Run `command` in the environment, on this process's terminal, and return its exit status.

    With `tasks`, it may start with the name of a task. With `sync` and no `prefix`, a project's outdated environment is
    updated first.
    """
    import subprocess

    selected_prefix = select_prefix(prefix, environment)
    if sync and prefix is None:
        sync_project_environment(selected_prefix, environment, listener)
    installed, directory = open_environment(selected_prefix), None
    variables = installed.get_variables()
    if not command:
        raise InputError("no command was given", "write it like `provision run -- nvcc --version`")
    if tasks:
        command, directory = expand_task(str(installed.prefix), list(command))
    if not (program := shutil.which(command[0], path=variables["PATH"])):
        raise InputError(f"there is no program `{command[0]}` in the environment or on `PATH`", "check its name")
    with subprocess.Popen([program, *command[1:]], env=variables, cwd=directory) as child:
        while child.returncode is None:
            with suppress(KeyboardInterrupt):  # the child receives SIGINT too, and handles it
                child.wait()
    return child.returncode


def shell(
    *,
    prefix: str | Path | None = None,
    environment: str | None = None,
    sync: bool = True,
    listener: Listener = ignore_event,
) -> int:
    """Start the user's shell in the environment, and return its exit status."""
    import tempfile

    selected_prefix = select_prefix(prefix, environment)
    if sync and prefix is None:
        sync_project_environment(selected_prefix, environment, listener)
    installed = open_environment(selected_prefix)
    program = os.environ.get("COMSPEC", "cmd") if os.name == "nt" else os.environ.get("SHELL") or "/bin/sh"
    # The user's start-up files may put another toolkit or conda first, so activation comes again after them.
    reactivation = f'. "${PREFIX_VARIABLE}/activate.sh"\nPS1="(provision) $PS1"\n'
    with tempfile.TemporaryDirectory() as temp_directory:
        options = []
        if Path(program).name == "bash":
            Path(temp_directory, "rc").write_text(f"[ ! -r ~/.bashrc ] || . ~/.bashrc\n{reactivation}")
            options = ["--rcfile", f"{temp_directory}/rc"]
        elif Path(program).name == "zsh":
            restore_zdotdir = f"ZDOTDIR={shlex.quote(os.environ.get('ZDOTDIR') or str(Path.home()))}\n"
            read = 'for file in "$ZDOTDIR"/.zshenv "$ZDOTDIR"/.zshrc; do [ ! -r "$file" ] || . "$file"; done\n'
            Path(temp_directory, ".zshrc").write_text(restore_zdotdir + read + reactivation)
            program, options = "env", [f"ZDOTDIR={temp_directory}", program]
        elif Path(program).name == "fish":
            options = ["--init-command", f"source ${PREFIX_VARIABLE}/activate.fish"]
        return run([program, *options], prefix=installed.prefix)


def remove(
    *, prefix: str | Path | None = None, environment: str | None = None, listener: Listener = ignore_event
) -> Path:
    """Delete the environment, unless it holds files that neither `provision` nor pip put there."""
    from provision.environment.prefix import remove_environment

    prefix = select_prefix(prefix, environment) if environment else prefix
    resolved_prefix = resolve_prefix(prefix or DEFAULT_PREFIX)
    is_linked = (resolved_prefix / STATE_DIRECTORY / LINK_FILE).exists()
    remove_environment(resolved_prefix, listener)
    if (link := Path(prefix or DEFAULT_PREFIX).expanduser()).is_symlink() and is_linked:
        link.unlink()
    return resolved_prefix
