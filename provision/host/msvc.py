"""The MSVC toolsets of a Windows machine, and the variables that entering one sets."""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from provision.utils import process
from provision.utils.errors import RefusedError
from provision.utils.versions import parse_version

_TIMEOUT_SECONDS = 120
_REPAIR_HINT = "repair the installation with the Visual Studio Installer"
# vcvarsall adds to whatever it finds, so it sees only Windows' own variables, never those of another toolset.
_SYSTEM_VARIABLES = (
    r"SYSTEM(ROOT|DRIVE)|WINDIR|COMSPEC|PATHEXT|OS|TE?MP|USERPROFILE|\w*APPDATA|(COMMON)?PROGRAM.*|PROCESSOR_.*"
)
_SYSTEM_DIRECTORIES = ("System32", "", "System32/WindowsPowerShell/v1.0")
_PRINT_VARIABLES = "import json, os; print(); print(json.dumps(dict(os.environ)))"


class Toolset(msgspec.Struct, frozen=True, kw_only=True):
    version: str  # `14.39.33519`
    installation: Path

    @property
    def compiler(self) -> str:
        """Toolset 14.39 holds `cl` 19.39."""
        return "19." + self.version.partition(".")[2]


def find_installed_toolsets(environ: Mapping[str, str] = os.environ) -> list[Toolset]:
    """Those that compile for x64, in every Visual Studio and Build Tools from 2017 on. The newest is first."""
    vswhere = Path(environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
    if not (vswhere.is_absolute() and vswhere.is_file()):
        return []
    arguments = ["-products", "*", "-prerelease", "-utf8", "-nologo", "-property", "installationPath"]
    listed = process.run_process([vswhere, *arguments], timeout=_TIMEOUT_SECONDS, separate_stdout=True)
    if not listed.ok:
        raise RefusedError(f"`{vswhere}` failed: {(listed.stdout + listed.output).strip()}", _REPAIR_HINT)
    installations = [
        Toolset(version=compiler.parents[3].name, installation=installation)
        for installation in map(Path, filter(None, listed.stdout.splitlines()))
        for compiler in installation.glob("VC/Tools/MSVC/*/bin/Host[xX]64/x64/cl.exe")
        if re.fullmatch(r"14\.[0-9]+\.[0-9]+", compiler.parents[3].name)
    ]
    return sorted(installations, key=lambda toolset: parse_version(toolset.version), reverse=True)


def get_toolset_variables(toolset: Toolset, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What `vcvarsall` adds or changes. `PATH` holds only the directories that it adds."""
    system = [str(Path(environ.get("SYSTEMROOT", "C:/Windows"), directory)) for directory in _SYSTEM_DIRECTORIES]
    before = {name: value for name, value in environ.items() if re.fullmatch(_SYSTEM_VARIABLES, name)}
    before |= {"PATH": os.pathsep.join(system), "VSCMD_SKIP_SENDTELEMETRY": "1", "_PYTHON": f'"{sys.executable}"'}
    # No path is on the command line, where cmd would read `&` and `%` in it.
    enter = [".\\vcvarsall.bat", "x64", f"-vcvars_ver={toolset.version}"]
    entered = process.run_process(
        [Path(system[0], "cmd.exe"), "/d", "/c", "call", *enter, "&&", "%_PYTHON%", "-I", "-S", "-c", _PRINT_VARIABLES],
        env=before,
        cwd=toolset.installation / "VC/Auxiliary/Build",
        timeout=_TIMEOUT_SECONDS,
    )
    banner, _, last_line = entered.output.strip().rpartition("\n")
    after: dict[str, str] = json.loads(last_line) if entered.ok else {}
    if after.get("VCTOOLSVERSION") != toolset.version:
        problem = (banner if entered.ok else entered.output).strip() or "it chose another"
        raise RefusedError(
            f"cannot enter toolset {toolset.version} of `{toolset.installation}`: {problem}", _REPAIR_HINT
        )
    if not after.get("WINDOWSSDKDIR"):
        hint = "add a Windows SDK in the Visual Studio Installer, under Individual components"
        raise RefusedError(f"toolset {toolset.version} has no Windows SDK, without which nothing links", hint)
    after["PATH"] = os.pathsep.join(
        directory for directory in after["PATH"].split(os.pathsep) if directory and directory not in system
    )
    return {
        name: value
        for name, value in after.items()
        if before.get(name) != value and name[0] != "_" and name != "PROMPT"
    }
