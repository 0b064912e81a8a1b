"""The packages that the user installed with pip, when the Python version or the prefix changes under them."""

import os
import shlex
from pathlib import Path

from provision.environment.backup import preserve_files
from provision.environment.model import Environment
from provision.environment.ownership import find_pip_distributions
from provision.utils.events import Listener, Notice

_MAX_SCRIPT_BYTES = 1 << 20


def remove_stranded_packages(environment: Environment, unmanaged_files: list[str], listener: Listener) -> None:
    """Move the packages of another Python version to a backup, since their commands would no longer start."""
    distributions = find_pip_distributions(environment.prefix, unmanaged_files)
    stranded = {path: names for path, names in distributions.items() if path.parent != environment.site_packages}
    if not stranded:
        return
    names = sorted({name for names in stranded.values() for name in names}.intersection(unmanaged_files))
    with preserve_files(environment.prefix, names, listener):
        for name in names:
            (environment.prefix / name).unlink(missing_ok=True)
    requirements = [path.stem.replace("-", "==", 1) for path in stranded]
    command = shlex.join(
        ["provision", "run", "--prefix", str(environment.prefix), "--", "pip", "install", *requirements]
    )
    listener(
        Notice(text=f"packages that you installed for another Python were removed; reinstall them with `{command}`")
    )


def relocate_pip_scripts(environment: Environment, old_prefix: Path, unmanaged_files: list[str]) -> None:
    """Make the commands that pip installed under `old_prefix` start this environment's Python."""
    old, new = (os.fsencode(prefix / "bin/python") for prefix in (old_prefix, environment.prefix))
    for names in find_pip_distributions(environment.prefix, unmanaged_files).values():
        for path in (environment.prefix / name for name in names):
            if (
                path.parent == environment.scripts_directory
                and path.is_file()
                and path.stat().st_size < _MAX_SCRIPT_BYTES
            ):
                *header, body = path.read_bytes().split(b"\n", 2)  # a long path stands on the second line
                if header and header[0].startswith(b"#!"):
                    path.write_bytes(b"\n".join([*(line.replace(old, new) for line in header), body]))
