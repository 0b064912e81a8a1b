"""The activation and post-link scripts of conda packages."""

import os
import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

import msgspec

from provision.environment.integrity import POST_LINK_MANIFEST
from provision.environment.model import Environment
from provision.environment.ownership import list_files
from provision.environment.records import list_conda_files
from provision.environment.variables import ActivationRow
from provision.utils import process
from provision.utils.errors import RefusedError
from provision.utils.events import Listener, Notice, report_step
from provision.utils.files import write_atomically

# provision's own activation replaces theirs.
_TOOLCHAIN_PACKAGE = re.compile(r"(gcc|gxx|binutils|clang|clangxx|sysroot|nvcc|vs20\d\d)(_.*)?|cuda-.*|cccl")
_INTERNAL_VARIABLE = re.compile(r"_.*|.*BACKUP.*|(OLD)?PWD|SHLVL|PROMPT|.*\W.*")
_INHERITED_VALUE = "provision-inherited-value"
_PRINT_VARIABLES = "import json, os; print(); print(json.dumps(dict(os.environ)))"
_TIMEOUT_SECONDS = 120


def read_package_activation(environment: Environment, activation: Sequence[ActivationRow]) -> list[ActivationRow]:
    """What the packages' activation scripts do, as rows, for the variables that `activation` leaves alone."""
    if not (environment.prefix / "etc/conda").is_dir():
        return []
    packages = (package for package in environment.locked.conda if not _TOOLCHAIN_PACKAGE.fullmatch(package.name))
    files = (file.path for package in packages for file in list_conda_files(environment.prefix, package.stem) or ())
    paths = sorted(Path(path) for path in files if path.startswith(str(environment.prefix / "etc/conda")))
    suffix = ".bat" if environment.on_windows else ".sh"
    scripts = [path for path in paths if path.parent.name == "activate.d" and path.suffix == suffix]
    values: dict[str, str] = {}
    for path in (path for path in paths if path.parent.name == "env_vars.d"):
        values |= msgspec.json.decode(path.read_bytes(), type=dict[str, str])
    base = _get_base_variables(environment)
    result = _run_activation_scripts(scripts, base | values, environment) if scripts else values
    values = {name: value for name, value in result.items() if base.get(name) != value}
    values = {
        name: value for name, value in values.items() if not _INTERNAL_VARIABLE.fullmatch(name) and "\n" not in value
    }
    # A script that extends a search path keeps the value that it inherits.
    probe = dict.fromkeys(values, _INHERITED_VALUE) | base
    extended = _run_activation_scripts(scripts, probe, environment) if scripts and values else {}
    rows: list[ActivationRow] = []
    for name, value in values.items():
        if name == "PATH" or _INHERITED_VALUE in extended.get(name, "").split(os.pathsep)[1:]:
            entries = [entry for entry in value.split(os.pathsep) if entry not in base.get(name, "").split(os.pathsep)]
            rows += [("prepend", name, os.pathsep.join(entries))] if entries else []
        else:
            rows.append(("set", name, value))
    reserved_names = {name for operation, name, _ in activation if operation in ("set", "unset")}
    return [row for row in rows if row[1] not in reserved_names]


def run_post_link_scripts(environment: Environment, names: Set[str], listener: Listener) -> None:
    """Run the scripts of the packages `names` that the recipe allows, and record the files that they write."""
    prefix = environment.prefix
    for package in (package for package in environment.locked.conda if package.name in names):
        script = (
            environment.scripts_directory / f".{package.name}-post-link.{'bat' if environment.on_windows else 'sh'}"
        )
        if not script.is_file():
            continue
        if package.name not in environment.post_link:
            hint = f'allow it with `post-link = ["{package.name}"]` under `[dependencies]`'
            listener(
                Notice(text=f"the post-link script of {package.name} was not run, as no lock pins its work; {hint}")
            )
            continue
        details = {"PREFIX": str(prefix), "PKG_NAME": package.name, "PKG_VERSION": package.version, "PKG_BUILDNUM": "0"}
        before = _stat_files(prefix)
        with report_step(listener, f"Running the post-link script of {package.name}"):
            command: list[str | Path] = ["cmd", "/d", "/c", script] if environment.on_windows else ["bash", script]
            result = process.run_process(
                command, env={**os.environ, **_get_base_variables(environment), **details}, cwd=prefix
            )
        manifest = environment.state_directory / POST_LINK_MANIFEST
        written = [name for name, status in _stat_files(prefix).items() if before.get(name) != status]
        previous = manifest.read_text("utf-8") if manifest.exists() else ""
        write_atomically(manifest, previous + "".join(f"{name}\n" for name in written))
        if not result.ok:
            message = (
                f"the post-link script of {package.name} failed with status {result.status}: {result.output[-400:]}"
            )
            raise RefusedError(message.strip(), f"fix the cause, or remove `{package.name}` from `post-link`")


def _stat_files(prefix: Path) -> dict[str, int]:
    return {name: os.lstat(prefix / name).st_mtime_ns for name in list_files(prefix)}


def _get_base_variables(environment: Environment) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in ("HOME", "SYSTEMROOT", "COMSPEC") if name in os.environ}
    system_path = os.environ.get("PATH", "") if environment.on_windows else os.defpath
    path = os.pathsep.join([str(environment.scripts_directory), system_path])
    return inherited | {"CONDA_PREFIX": str(environment.prefix), "PATH": path, "LC_ALL": "C"}


def _run_activation_scripts(
    scripts: Sequence[Path], variables: Mapping[str, str], environment: Environment
) -> dict[str, str]:
    reporter: list[str | Path] = [environment.python, "-I", "-S", "-c", _PRINT_VARIABLES]
    if environment.on_windows:
        command = ["cmd", "/d", "/c", *(part for script in scripts for part in ("call", script, "&")), *reporter]
    else:
        loop = 'while [ "$1" != -- ]; do _script=$1; shift; . "$_script"; done; shift; exec "$@"'
        command = ["bash", "-c", loop, "bash", *scripts, "--", *reporter]
    result = process.run_process(command, env=variables, timeout=_TIMEOUT_SECONDS)
    try:
        return msgspec.json.decode(result.output.strip().rpartition("\n")[2], type=dict[str, str])
    except msgspec.DecodeError:
        message = f"an activation script in `{scripts[0].parent}` failed: {result.output.strip()[-400:]}"
        raise RefusedError(message, "remove the conda package that holds it") from None
