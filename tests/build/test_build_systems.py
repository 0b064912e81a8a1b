"""Make, Meson, CMake and scikit-build-core with real nvcc, and a portable wheel."""

import json
import subprocess
import sys
import zipfile

import pytest

from provision.utils.elf import read_device_codes
from tests.conftest import run_provision
from tests.support.projects import make_cuda_project, write_files

pytestmark = pytest.mark.real

RECIPE = """\
[stack]
python = "3.12"
cuda = "12.8"
[target]
gpus = ["9.0+PTX"]
glibc = "2.28"
[dependencies]
conda = ["make"]
pypi = ["meson", "cmake", "scikit-build-core"]
"""
KERNEL = """\
#include <cstdio>
#include <vector>
__global__ void fill(int* values) { values[threadIdx.x] = 1; }
int main() { std::printf("%d", int(std::vector<int>(3).size())); }
"""
CMAKE = "cmake_minimum_required(VERSION 3.24)\nproject(demo CXX CUDA)\nadd_executable(demo main.cu)\n"
BUILDS = {
    "make": ({"Makefile": "demo: main.cu\n\tnvcc -std=c++11 main.cu -o demo $(LDFLAGS)\n"}, "make && ./demo"),
    "meson": (
        {"meson.build": "project('x', 'cpp', 'cuda')\nexecutable('demo', 'main.cu', dependencies: dependency('cuda'))"},
        "meson setup out && meson compile -C out && out/demo",
    ),
    "cmake": (
        {"CMakeLists.txt": CMAKE + "install(TARGETS demo)"},
        "cmake -B out -G Ninja && cmake --build out && cmake --install out --prefix here && here/bin/demo",
    ),
}


@pytest.fixture(scope="module")
def run_command(tmp_path_factory, real_variables):
    directory = write_files(tmp_path_factory.mktemp("systems"), {"provision.toml": RECIPE})

    def run(*argv, cwd=directory):
        result = run_provision(*argv, cwd=cwd, env=real_variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run("create", "--no-verify")
    run.directory = directory
    return run


@pytest.mark.parametrize("system", BUILDS)
def test_a_program_builds_and_runs(run_command, system):
    files, script = BUILDS[system]
    directory = write_files(run_command.directory / system, files | {"main.cu": KERNEL})
    assert run_command("run", "sh", "-c", script, cwd=directory).endswith("3")


def test_scikit_build_core_builds_and_writes_compile_commands(run_command):
    pyproject = '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
    files = {
        "pyproject.toml": pyproject + '[project]\nname = "demo"\nversion = "1"',
        "CMakeLists.txt": CMAKE + "install(TARGETS demo DESTINATION demo)",
        "demo/__init__.py": "",
        "main.cu": KERNEL,
    }
    directory = write_files(run_command.directory / "skbuild", files)
    assert "device code for sm_90" in run_command("build", "--force", cwd=directory / "demo")
    (entry,) = json.loads((directory / "build/compile_commands.json").read_text())
    assert entry["file"] == str(directory / "main.cu")


def test_setuptools_build_writes_compile_commands_and_a_portable_wheel(run_command, tmp_path):
    directory = write_files(run_command.directory / "setuptools", make_cuda_project())
    run_command("build", directory, "--force")
    entries = json.loads((directory / "build/compile_commands.json").read_text())
    assert entries
    assert all(entry["file"].startswith(str(directory)) for entry in entries)

    run_command("build", directory, "--wheel", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.endswith("+cu128-cp312-cp312-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "unpacked")
    codes = {str(code) for path in tmp_path.rglob("*.so") for code in read_device_codes(path)}
    assert codes == {"9.0", "9.0+PTX"}
    assert not [
        path
        for path in tmp_path.rglob("*")
        if path.is_file() and path.suffix in (".json", "") and str(run_command.directory).encode() in path.read_bytes()
    ]
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    assert "manylinux" in shown
