"""Writes the toolkit view and the activation, after packages are installed."""

from collections.abc import Sequence
from pathlib import Path

from provision.environment.generated_files import write_generated_files
from provision.environment.model import Environment
from provision.environment.shell_scripts import render_activation_files
from provision.environment.toolkit_view import build_toolkit_view
from provision.environment.variables import ActivationRow


def write_toolkit_and_activation(
    environment: Environment, activation: Sequence[ActivationRow], *, with_wheels: bool
) -> None:
    files: dict[Path, Path | str] = {environment.prefix / ".gitignore": "*\n"}
    if environment.on_windows:
        from provision.environment.windows import link_toolkit

        link_toolkit(environment.prefix, environment.cuda_home)
    else:
        files |= build_toolkit_view(environment, with_wheels=with_wheels)
    write_generated_files(environment.prefix, {**files, **render_activation_files(environment, activation)})
