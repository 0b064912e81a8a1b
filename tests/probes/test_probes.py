"""The probes, with real nvcc and gcc. This machine has no GPU, so a stand-in driver and host memory take its place."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest
from msgspec.structs import replace

from provision.environment.model import open_environment
from provision.probes.catalog import TOOLKIT_PROBES, TORCH_PROBES, select_probes
from provision.probes.compile import TorchPaths, compile_probes
from provision.probes.report import run_probes, write_bundle
from provision.probes.verification import make_toolchain
from provision.recipe.parse import CUDA_LIBRARIES
from provision.utils.events import ignore_event
from tests.conftest import run_provision

pytestmark = pytest.mark.real
KERNEL, _, CUB, *_ = TOOLKIT_PROBES
# `GPUS` lists their architectures; `INIT` is what cuInit returns.
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return atoi(getenv("INIT")); }
int cuGetErrorString(int status, const char** text) { *text = "unknown error"; return 0; }
int cuDeviceGetCount(int* count) { *count = strlen(getenv("GPUS")) / 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "Stand-in"); return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
    *value = which == 20 ? 0 : getenv("GPUS")[2 * device + which - 75] - '0';
    return 0;
}
"""
# Does the plain kernel's work on the host, and gets it wrong on the GPU that `FAULTY` names.
RUNTIME = """
#include <stdlib.h>
#include <string.h>
typedef struct { unsigned x, y, z; } dim3;
static int current;
int __wrap_cudaSetDevice(int device) { current = device; return 0; }
int __wrap_cudaMalloc(void** memory, size_t size) { *memory = malloc(size); return 0; }
int __wrap_cudaMemcpy(void* to, const void* from, size_t size, int kind) { memcpy(to, from, size); return 0; }
int __wrap_cudaGetLastError(void) { return 0; }
int __wrap_cudaDeviceSynchronize(void) { return 0; }
int __wrap_cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, void* stream) {
    int* values = *(int**)arguments[0];
    for (int i = 0; i < grid.x * block.x; i++) values[i] *= values[i];
    if (getenv("FAULTY") && atoi(getenv("FAULTY")) == current) values[255]++;
    return 0;
}
"""


@pytest.fixture(scope="module")
def toolchain(real_prefix):
    environment = open_environment(real_prefix)
    return make_toolchain(environment, environment.get_variables())


def override_variables(toolchain, **variables):
    return replace(toolchain, variables=toolchain.variables | variables)


@pytest.fixture(scope="module")
def run_on_fake_gpu(toolchain, tmp_path_factory):
    """The kernel probe, and a toolchain whose variables lead it to the stand-in driver."""
    directory, gcc = tmp_path_factory.mktemp("gpu"), [toolchain.variables["CC"], "-fPIC", "-x", "c", "-"]
    subprocess.run([*gcc, "-shared", "-o", directory / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    subprocess.run([*gcc, "-c", "-o", directory / "runtime.o"], input=RUNTIME, text=True, check=True)
    wrapped = [f"--wrap={line.split('__wrap_')[1].split('(')[0]}" for line in RUNTIME.splitlines() if "__wrap_" in line]
    linking = override_variables(toolchain, NVCC_APPEND_FLAGS=f"-Xlinker={','.join(wrapped)},{directory}/runtime.o")
    compiled = compile_probes([KERNEL], linking, directory / "probes", ignore_event)
    return compiled, override_variables(toolchain, LD_LIBRARY_PATH=str(directory), INIT="0", GPUS="90")


def report_on(run_on_fake_gpu, gpus_present=False, **variables):
    compiled, toolchain = run_on_fake_gpu
    report = run_probes(compiled, override_variables(toolchain, **variables), gpus_present=gpus_present)
    return report.ok, report.ran_on_gpu, [f"{check.status} {check.name}: {check.detail}" for check in report.checks]


def test_without_a_gpu_nothing_is_called_passed(real_prefix, real_variables):
    variables = real_variables | {"CUDA_VISIBLE_DEVICES": ""}
    result = run_provision("verify", "--prefix", real_prefix, "--json", env=variables)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["ran_on_gpu"]) == (0, True, False)
    probes = {check["name"]: (check["status"], check["detail"][:17]) for check in report["checks"][1:]}
    assert probes == {probe.name: ("skipped", "compiled, not run") for probe in TOOLKIT_PROBES}
    assert "Compiling" not in result.stderr
    assert run_provision("verify", "--prefix", real_prefix, "--require-gpu", env=variables).returncode == 1


def test_right_values_pass_on_every_gpu_that_fits(run_on_fake_gpu):
    assert report_on(run_on_fake_gpu, GPUS="908690") == (
        True,
        True,
        [
            "skipped gpu 1: GPU 1 (Stand-in, 8.6) does not fit: the probes were built for 9.0",
            "passed kernel: right on GPU 0 (Stand-in, 9.0), GPU 2 (Stand-in, 9.0)",
        ],
    )


def test_a_wrong_value_on_one_gpu_fails(run_on_fake_gpu):
    wrong = "failed kernel: on GPU 1 (Stand-in, 9.0): wrong value: a square is 65537, not 65536"
    assert report_on(run_on_fake_gpu, GPUS="9090", FAULTY="1") == (False, False, [wrong])


@pytest.mark.parametrize("state", [{"INIT": "999"}, {"INIT": "100", "gpus_present": True}])
def test_a_gpu_that_is_present_but_unusable_fails(run_on_fake_gpu, state):
    ok, ran, checks = report_on(run_on_fake_gpu, **state)
    assert (ok, ran) == (False, False)
    assert checks[0].startswith("failed gpu: a GPU is present, but the driver")


@pytest.mark.parametrize(("gpus", "status"), [("90", 0), ("86", 1)])
def test_a_bundle_gives_the_same_report_with_nothing_but_python(run_on_fake_gpu, tmp_path, gpus, status):
    compiled, toolchain = run_on_fake_gpu
    write_bundle(compiled, toolchain, [], tmp_path / "bundle")
    shutil.copytree(tmp_path / "bundle", tmp_path / "copy", copy_function=shutil.copyfile)
    variables = {"GPUS": gpus, "INIT": "0", "LD_LIBRARY_PATH": toolchain.variables["LD_LIBRARY_PATH"]}
    command = [sys.executable, "-I", "-S", tmp_path / "copy/run.py", "--json"]
    result = subprocess.run(command, env=variables, capture_output=True)
    checks = [f"{entry['status']} {entry['name']}: {entry['detail']}" for entry in json.loads(result.stdout)["checks"]]
    assert result.returncode == status
    assert checks == report_on(run_on_fake_gpu, GPUS=gpus)[2]


def test_a_bundle_goes_only_into_a_new_directory_or_over_another(real_prefix, real_variables, tmp_path):
    def write_bundle():
        return run_provision("verify", "--prefix", real_prefix, "--bundle", tmp_path, env=real_variables).returncode

    (tmp_path / "run.py").write_text("mine")
    assert write_bundle() == 2
    assert (tmp_path / "run.py").read_text() == "mine"
    (tmp_path / "run.py").unlink()
    assert (write_bundle(), write_bundle()) == (0, 0)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 50e6


def change_release(text):
    return text.replace("12080", "12060").replace("CUB_VERSION 2007", "CUB_VERSION 2005")


@pytest.mark.parametrize(
    ("probe", "header", "change", "detail"),
    [
        (KERNEL, "cuda_runtime_api.h", None, "cuda_runtime_api.h: No such file"),
        (KERNEL, "cuda_runtime_api.h", change_release, "cuda_runtime.h is of another release"),
        (CUB, "cub/version.cuh", change_release, "CUB is of another release"),
    ],
)
def test_a_missing_header_or_one_of_another_release_fails(toolchain, tmp_path, probe, header, change, detail):
    home = tmp_path / "cuda"
    shutil.copytree(toolchain.cuda_home / "include", home / "include")
    (home / "bin").mkdir()
    for path in (*toolchain.cuda_home.glob("[ln]*"), *toolchain.cuda_home.glob("bin/*")):
        (home / path.relative_to(toolchain.cuda_home)).symlink_to(path)
    text = (home / "include" / header).read_text()
    (home / "include" / header).unlink()
    if change:
        (home / "include" / header).write_text(change(text))
    broken = replace(toolchain, cuda_home=home, compiler=home / "bin/nvcc")
    report = run_probes(compile_probes([probe], broken, tmp_path / "out", ignore_event), broken)
    assert not report.ok
    assert detail in report.checks[-1].detail
    assert report.checks[-1].fix


def test_the_pybind11_probe_compiles_and_imports(toolchain, real_prefix, tmp_path):
    """With pybind11's own headers in the place of torch's copy."""
    include, package = next(real_prefix.glob("include/python3*")), Path(pybind11.__file__).parent
    paths = TorchPaths(python=real_prefix / "bin/python", python_include=include, package=package)
    stack = replace(toolchain.stack, torch="2.9.1", torch_variant="cu128")
    with_torch = override_variables(replace(toolchain, torch=paths, stack=stack), CUDA_VISIBLE_DEVICES="")
    (check,) = run_probes(compile_probes(TORCH_PROBES[1:], with_torch, tmp_path, ignore_event), with_torch).checks
    assert (check.name, check.status) == ("pybind11", "skipped")
    assert check.detail.startswith("compiled, not run")


def test_every_library_has_a_probe(toolchain):
    assert all(probe.source.is_file() for probe in select_probes(replace(toolchain.stack, torch="2.9"), CUDA_LIBRARIES))


def test_bare_nvcc_and_cmake_use_only_the_environment(real_variables, tmp_path):
    """In a prefix with letters outside ASCII, and from a shell that points at another toolkit."""
    foreign, prefix = tmp_path / "foreign", tmp_path / "umgebung-\u00fc\u65e5"
    for file in ("bin/nvcc", "bin/gcc", "include/cuda_runtime.h", "include/nvrtc.h", "lib64/libnvrtc.so"):
        (foreign / file).parent.mkdir(parents=True, exist_ok=True)
        (foreign / file).write_text("#error the foreign toolkit got in\nexit 1\n")
        (foreign / file).chmod(0o755)
    variables = real_variables | dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CMAKE_PREFIX_PATH"), str(foreign))
    variables |= {"CPATH": f"{foreign}/include", "PATH": f"{foreign}/bin:{variables['PATH']}"}
    recipe = '[stack]\ncuda = "12.8"\npython = "3.12"\ncuda-libraries = ["nvrtc"]\n[dependencies]\nconda = ["cmake"]\n'
    (tmp_path / "provision.toml").write_text(recipe)
    (tmp_path / "main.cu").write_text(
        "#include <nvrtc.h>\n#include <stdio.h>\n__global__ void kernel() {}\n"
        'int main() { int major, minor; nvrtcVersion(&major, &minor); printf("%d.%d", major, minor); }\n'
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.24)\nproject(x CXX CUDA)\nfind_package(CUDAToolkit REQUIRED)\n"
        "add_executable(main main.cu)\ntarget_link_libraries(main CUDA::nvrtc)\n"
    )
    build = "nvcc main.cu -lnvrtc -o bare && cmake -G Ninja -B build && cmake --build build"
    for argv in (["create", "--gpu", "9.0"], ["run", "sh", "-c", build]):
        result = run_provision(argv[0], "--prefix", prefix, *argv[1:], cwd=tmp_path, env=variables)
        assert result.returncode == 0, result.stdout + result.stderr
    assert [subprocess.check_output(tmp_path / name, env={}) for name in ("bare", "build/main")] == [b"12.8"] * 2
