"""Projects in directories whose names nvcc cannot take, or that are not ASCII."""

import shutil
import subprocess

import pytest

from tests.conftest import run_provision
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import write_files

NAMES = ["My Project", "\u0939\u093f\u0928\u094d\u0926\u0940", "\u0e17\u0e35\u0e48\u0e19\u0e35\u0e48", "cafe\u0301"]


def create(directory):
    result = run_provision("create", "--no-verify", "--gpu", "9.0", cwd=directory)
    assert result.returncode == 0, result.stderr
    return (directory / ".provision/env").resolve()


def read_active_prefix(directory):
    return run_provision("run", "--", "printenv", "PROVISION_ENV", cwd=directory).stdout.strip()


@pytest.mark.parametrize("name", NAMES)
def test_a_project_is_created_used_and_removed(mirror, tmp_path, name):
    directory = write_files(tmp_path / name, {"provision.toml": CUDA_RECIPE})
    prefix = create(directory)
    assert " " not in str(prefix)
    assert read_active_prefix(directory) == str(prefix)
    assert run_provision("remove", cwd=directory).returncode == 0
    assert not prefix.exists()
    assert list((directory / ".provision").iterdir()) == []


def test_a_copy_of_a_linked_project_gets_its_own_environment_and_a_move_keeps_it(mirror, tmp_path):
    original = write_files(tmp_path / "My Project", {"provision.toml": CUDA_RECIPE})
    prefix = create(original)
    copy = shutil.copytree(original, tmp_path / "My Copy", symlinks=True)
    activate = ["bash", "-c", ". .provision/env/activate.sh"]
    assert [subprocess.run(activate, cwd=path, capture_output=True).returncode for path in (original, copy)] == [0, 1]
    assert read_active_prefix(copy) == ""
    assert create(copy) != prefix
    assert create(original.rename(tmp_path / "Moved Project")) == prefix


@pytest.mark.real
def test_the_probes_compile_below_such_directories(tmp_path, real_variables):
    directory = tmp_path.joinpath(*NAMES)
    directory.mkdir(parents=True)
    variables = real_variables | {"XDG_DATA_HOME": str(tmp_path.joinpath(*NAMES[1:]))}
    (directory / "kernel.cu").write_text("__global__ void kernel() {}\nint main() { return 0; }\n")
    for command in (["create", "cuda-12.8", "--gpu", "9.0"], ["run", "--", "nvcc", "kernel.cu"], ["remove"]):
        result = run_provision(*command, cwd=directory, env=variables)
        assert result.returncode == 0, result.stdout + result.stderr
