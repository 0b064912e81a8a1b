"""Every way into an environment gives the same variables, and lets nothing foreign in."""

import json
import os
import pty
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from provision import api
from provision.environment.shell_scripts import render_script
from provision.standalone.activate import ACTIVATION_FILE
from tests.conftest import run_provision

DUMP = "import json, os; print(json.dumps(dict(os.environ)))"


@pytest.fixture(scope="module")
def shells(tmp_path_factory, real_variables):
    """A directory with the real fish, zsh and PowerShell, as a recipe's conda dependencies."""
    directory = tmp_path_factory.mktemp("shells")
    recipe = '[stack]\ncuda = "12.8"\npython = "3.12"\n[dependencies]\nconda = ["fish", "zsh", "powershell"]\n'
    (directory / "provision.toml").write_text(recipe)
    created = run_provision("create", "--no-verify", "--gpu", "9.0", cwd=directory, env=real_variables)
    assert created.returncode == 0, created.stderr
    return directory / ".provision/env/bin"


def read_sourced_variables(shell, file, variables):
    dump = f"'{sys.executable}' -I -c '{DUMP}'"
    if shell.name == "pwsh":
        argv = ["-NoProfile", "-Command", f". '{file}'; & {dump}"]
        variables = {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1", "POWERSHELL_TELEMETRY_OPTOUT": "1", **variables}
        variables["POWERSHELL_UPDATECHECK"] = "Off"
    else:
        argv = ["-c", f"source {file}; {dump}" if shell.name == "fish" else f"set -eu; . {file}; . {file}; {dump}"]
    return json.loads(subprocess.check_output([shell, *argv], env=variables))


@pytest.fixture
def polluted(project, tmp_path):
    """A shell with another toolkit and another conda environment in it."""
    project.create()
    for directory, file in (("other cuda", "libcudart.so.13"), ("driver", "libcuda.so.1"), ("driver", "libcudart.so")):
        (tmp_path / directory).mkdir(exist_ok=True)
        (tmp_path / directory / file).touch()
    names = "CUDA_HOME CUDA_PATH CPATH CONDA_PREFIX CC CXX CFLAGS NVCC_PREPEND_FLAGS CUB_HOME CUDAARCHS LIBRARY_PATH"
    libraries = f"{tmp_path}/other cuda:{tmp_path}/driver:/opt/mpi/lib"
    return {**os.environ, **dict.fromkeys(names.split(), "/foreign"), "LD_LIBRARY_PATH": libraries}


def check_activated(variables, project):
    assert not [name for name, value in variables.items() if "/foreign" in value]
    assert variables["CUDA_HOME"] == variables["CUDA_PATH"] == str(project.prefix / "cuda")
    assert variables["PATH"].startswith(f"{project.prefix}/cuda/bin:{project.prefix}/bin:")
    assert variables["PATH"].count(f"{project.prefix}/bin") == 1
    assert variables["LD_LIBRARY_PATH"] == f"{project.directory}/driver:/opt/mpi/lib"
    assert (variables["TORCH_CUDA_ARCH_LIST"], variables["CUDAARCHS"]) == ("9.0", "90")


def test_run(project, polluted, provision):
    result = provision("run", "--prefix", "env", "--", sys.executable, "-c", DUMP, env=polluted)
    check_activated(json.loads(result.stdout), project)


def test_the_environments_python_activates_itself_but_keeps_later_choices(project, polluted):
    python = [project.prefix / "bin/python", "-c", DUMP]
    variables = json.loads(subprocess.check_output(python, env=polluted))
    check_activated(variables, project)
    assert json.loads(subprocess.check_output(python, env=variables | {"CUDAARCHS": "86"}))["CUDAARCHS"] == "86"


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "kind"), [("sh", "sh"), ("bash", "sh"), ("zsh", "sh"), ("fish", "fish"), ("pwsh", "ps1")]
)
def test_scripts(shells, project, polluted, name, kind):
    shell = shells / name if (shells / name).exists() else shells / f"/bin/{name}"
    check_activated(read_sourced_variables(shell, project.prefix / f"activate.{kind}", polluted), project)


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "start_up"), [("bash", ".bashrc"), ("zsh", ".zshrc"), ("fish", ".config/fish/config.fish")]
)
def test_shell_activates_after_the_users_start_up_files(shells, project, polluted, tmp_path, name, start_up):
    (file := tmp_path / "home" / start_up).parent.mkdir(parents=True)
    file.write_text("export CUDA_HOME=/foreign MINE=kept\n")
    variables = polluted | {"HOME": str(tmp_path / "home"), "TERM": "dumb"}
    variables["SHELL"] = str(shells / name if name != "bash" else "/bin/bash")
    controller, terminal = pty.openpty()
    os.write(controller, f"'{sys.executable}' -c '{DUMP}' > dump; exit 5\n".encode())
    command = [sys.executable, "-m", "provision", "shell", "--prefix", "env"]
    result = subprocess.run(command, env=variables, preexec_fn=lambda: os.login_tty(terminal), timeout=60)
    assert result.returncode == 5
    dumped = json.loads((tmp_path / "dump").read_text())
    assert (dumped["CUDA_HOME"], dumped["MINE"]) == (str(project.prefix / "cuda"), "kept")


@pytest.mark.real
def test_the_environments_cxx_library_is_loaded_before_any_other_can_be(real_prefix):
    maps = subprocess.check_output([real_prefix / "bin/python", "-c", "print(open('/proc/self/maps').read())"], env={})
    assert f"{real_prefix}/lib/libstdc++.so".encode() in maps


def test_a_script_refuses_a_damaged_environment(project):
    project.create()
    (project.prefix / "bin/ptxas").unlink()
    api.verify(prefix=project.prefix)
    result = subprocess.run(["sh", "-c", ". env/activate.sh || echo $CUDAARCHS."], capture_output=True, text=True)
    assert result.stdout == ".\n"
    assert "provision create" in result.stderr


AWKWARD = st.text(st.sampled_from(list("'\"`$\\;&|(){}%!*#~ \u2019\u00e9ab")), min_size=1, max_size=12)


@pytest.mark.real
@pytest.mark.parametrize(("name", "kind"), [("/bin/sh", "sh"), ("fish", "fish"), ("pwsh", "ps1")])
@settings(max_examples=2, derandomize=True, deadline=None, database=None)
@given(values=st.lists(AWKWARD, min_size=40, max_size=40))
@example(values=["$(touch ran)", "`touch ran`", "'; touch ran; '", "\\", "a\u2019; exit; \u2019"])
def test_values_stay_text(shells, tmp_path_factory, name, kind, values):
    directory = tmp_path_factory.mktemp("script")
    state_directory = directory / "provision-meta"
    state_directory.mkdir()
    (state_directory / ACTIVATION_FILE).touch()
    rows = [("set", f"V{number}", value) for number, value in enumerate(values)]
    (directory / f"activate.{kind}").write_text(render_script(kind, rows, state_directory), "utf-8")
    variables = read_sourced_variables(
        shells / name, directory / f"activate.{kind}", {"LANG": "C.UTF-8", "HOME": str(directory)}
    )
    assert [variables[name] for _, name, _ in rows] == values
