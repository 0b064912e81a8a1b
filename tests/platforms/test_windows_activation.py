"""Windows' own Python and cmd under Wine. Visual Studio and the CUDA packages are stand-ins."""

import json

import msgspec
import pytest

from provision.conda.install import install_conda
from provision.utils.events import ignore_event
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.recipes import lock_recipe
from tests.support.visual_studio import create_visual_studio
from tests.support.wine import format_windows_path

pytestmark = pytest.mark.real

ACTIVATE = """
import sys, msgspec
from pathlib import Path
from provision.host.msvc import Toolset
from provision.environment import windows
from provision.environment.model import Environment
from provision.environment.generated_files import write_generated_files
from provision.environment.shell_scripts import render_activation_files
from provision.environment.variables import build_activation
from provision.lock.model import PlatformLock

prefix, studio = map(Path, sys.argv[1:3])
# vswhere asks a COM server that only Microsoft's installer registers.
windows.find_installed_toolsets = lambda: [Toolset(version=version, installation=studio) for version in sys.argv[3:]]
environment = Environment(prefix=prefix, locked=msgspec.json.decode(sys.stdin.read(), type=PlatformLock), gpus=("8.6",))
rows = build_activation(environment)
windows.link_toolkit(prefix, environment.cuda_home)
write_generated_files(prefix, render_activation_files(environment, rows))
"""
PRINT = "import json, os; print(json.dumps(dict(os.environ)))"


@pytest.fixture
def activate(wine, mirror, tmp_path):
    """Makes the environment's own files under Wine, from inside another toolset's developer prompt."""
    locked = lock_recipe(CUDA_RECIPE, "win-64").platforms["win-64"]
    studio = create_visual_studio(tmp_path / "Program Files (x86)/VS 2026", "14.51.36231", "14.44.35207")

    def make(prefix):
        install_conda(locked.conda, prefix, "win-64", ignore_event)
        arguments = (
            wine.python,
            "-c",
            ACTIVATE,
            format_windows_path(prefix),
            format_windows_path(make.studio),
            "14.51.36231",
            "14.44.35207",
        )
        return wine.run(*arguments, text=msgspec.json.encode(locked).decode(), INCLUDE="C:\\other")

    make.studio = studio
    return make


def read_activated_variables(wine, prefix, **variables):
    script = (
        f'@call activate.bat\r\n@if errorlevel 1 exit /b 1\r\n@"{format_windows_path(wine.python)}" -c "{PRINT}"\r\n'
    )
    (prefix / "use.bat").write_text(script)
    return wine.run("cmd", "/c", "use.bat", cwd=prefix, **variables)


def test_activate_bat_enters_the_fitting_toolset_and_the_toolkit(wine, activate, tmp_path):
    prefix = tmp_path / "my env (1)"
    made = activate(prefix)
    assert made.returncode == 0, made.stderr
    assert (prefix / "cuda/lib/x64/cudart.lib").samefile(prefix / "Library/lib/cudart.lib")
    used = read_activated_variables(wine, prefix, INCLUDE="C:\\other", NVCC_PREPEND_FLAGS="-G")
    assert used.returncode == 0, used.stderr
    variables = json.loads(used.stdout)
    tools = format_windows_path(activate.studio / "VC/Tools/MSVC/14.44.35207")
    assert variables["INCLUDE"] == f"{tools}\\include;"
    assert variables["CUDA_HOME"] == format_windows_path(prefix / "cuda")
    assert (variables["DISTUTILS_USE_SDK"], variables["TORCH_CUDA_ARCH_LIST"]) == ("1", "8.6")
    assert not variables.keys() & {"NVCC_PREPEND_FLAGS", "__VSCMD_PREINIT_PATH", "_PYTHON"}
    path = variables["PATH"].split(";")
    assert (path[0], path[4]) == (format_windows_path(prefix / "cuda/bin"), f"{tools}\\bin\\HostX64\\x64")
    assert len(path) == len(set(path))

    (prefix / "provision-meta/dirty").touch()
    refused = read_activated_variables(wine, prefix)
    assert (refused.returncode, "incomplete" in refused.stderr) == (1, True)


def test_a_path_beyond_ascii_is_captured_whole(activate, tmp_path):
    activate.studio = activate.studio.rename(tmp_path / "Büro 工具")
    assert activate(tmp_path / "env").returncode == 0
    assert f"INCLUDE\t{format_windows_path(activate.studio)}\\VC" in (
        tmp_path / "env/provision-meta/activation.tsv"
    ).read_text("utf-8")


def test_a_toolset_that_cannot_be_entered_is_refused(activate, tmp_path):
    (activate.studio / "VC/sdk").rmdir()
    assert "has no Windows SDK" in activate(tmp_path / "env").stderr
    (activate.studio / "VC/Auxiliary/Build/vcvarsall.bat").write_text("@echo [ERROR:vcvars.bat] not found\r\n")
    assert "cannot enter toolset 14.44.35207" in (output := activate(tmp_path / "env").stderr)
    assert "[ERROR:vcvars.bat] not found" in output
