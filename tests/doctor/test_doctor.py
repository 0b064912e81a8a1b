"""Breaks copies of a real toolkit, and real binaries. Only the driver and torch are stand-ins."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from provision.doctor import doctor, driver, format_markdown, probes
from provision.doctor.driver_script import KERNEL
from provision.host import toolkits
from provision.utils.elf import format_device_codes, read_binary
from provision.utils.errors import InputError

pytestmark = pytest.mark.real
DATA = Path(__file__).parents[1] / "data/doctor"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
FAIL = "#include <string>\nnamespace c10::detail { void torchCheckFail(const char *, const std::string &)%s }\n"
USE = 'void use() { c10::detail::torchCheckFail("", ""); }'


@pytest.fixture(scope="module")
def built(real_prefix, tmp_path_factory):
    """A directory of small real libraries."""
    directory, tools = tmp_path_factory.mktemp("built"), real_prefix / "cuda/bin"

    def build(output, tool, language, source, *flags):
        (directory / output).parent.mkdir(parents=True, exist_ok=True)
        (directory / "source").write_text(source)
        command = [tools / tool, "-shared", "-x", language, "source", "-o", output, *flags]
        subprocess.run(command, cwd=directory, check=True, env={"PATH": f"{tools}:{os.defpath}"})

    def compile_library(output, source, *flags):
        build(output, "g++", "c++", source, "-fPIC", "-static-libstdc++", f"-Wl,-soname={Path(output).name}", *flags)

    def compile_kernel(output, *codes):
        flags = ["-Xcompiler=-fPIC", *(f"-gencode=arch=compute_{arch},code={code}" for arch, code in codes)]
        build(output, "nvcc", "cu", "__global__ void k(int *p) { *p = 1; }", *flags)

    build("driver/libcuda.so.1", "gcc", "c", (DATA / "driver.c").read_text(), "-fPIC")
    shutil.copy(directory / "driver/libcuda.so.1", directory / "driver/libnvidia-ml.so.1")
    wheels = "site/nvidia/nvjitlink/lib"
    compile_library(f"{wheels}/libnvJitLink.so.12", 'extern "C" void __nvJitLinkCreate_12_8() {}')
    compile_library("old/libnvJitLink.so.12.1.105", "")
    (directory / "old/libnvJitLink.so.12").symlink_to("libnvJitLink.so.12.1.105")
    (directory / "site/nvidia_nvjitlink_cu12-12.8.93.dist-info").mkdir()
    (directory / "site/nvidia_nvjitlink_cu12-12.8.93.dist-info/RECORD").write_text(
        f"{wheels[5:]}/libnvJitLink.so.12,,\n"
    )
    links = [f"-L{wheels}", "-l:libnvJitLink.so.12", "-Wl,--enable-new-dtags,-rpath=$ORIGIN/../../nvidia/nvjitlink/lib"]
    calls = 'extern "C" void __nvJitLinkCreate_12_8(); void link() { __nvJitLinkCreate_12_8(); }'
    compile_library("site/torch/lib/libc10.so", FAIL % "{}" + calls, *links)
    shutil.copy(DATA / "torch.py", directory / "site/torch/__init__.py")
    torch = ["-Wl,--no-as-needed", "-Lsite/torch/lib", "-lc10"]
    compile_library("fits.so", FAIL % ";" + USE, *torch)
    compile_library("old_abi.so", FAIL % ";" + USE, "-D_GLIBCXX_USE_CXX11_ABI=0", *torch)
    compile_library("other_torch.so", (FAIL % ";" + USE).replace("torchCheckFail", "removedSince"), *torch)
    compile_library("absent/libavcodec.so", "")
    compile_library("optional.so", "", *torch, "-Labsent", "-lavcodec")
    compile_library("crashes.so", "#include <cstdlib>\nint started = (std::abort(), 0);", *torch)
    compile_kernel("ampere.so", (80, "sm_80"), (86, "sm_86"))
    compile_kernel("portable.so", (80, "compute_80"), ("90a", "sm_90a"))
    return directory


@pytest.fixture
def machine(real_prefix, built, tmp_path, monkeypatch):
    """A machine with one GPU and a bare Python. It has no toolkit, whatever the real one has."""
    for name in list(os.environ):
        monkeypatch.delenv(name)
    monkeypatch.setattr(toolkits, "_STANDARD_HOMES", ())
    monkeypatch.setattr(toolkits, "DEFAULT_HOME", tmp_path / "none")
    monkeypatch.setattr(driver, "ROOT", tmp_path)
    venv.create(tmp_path / "venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "venv"}))
    defaults = {"PATH": tmp_path / "venv/bin", "LD_LIBRARY_PATH": built / "driver", "HOME": tmp_path / "home"}

    def diagnose(*, compiling=False, options=None, **variables):
        if "CUDA_HOME" in variables:
            variables.setdefault("PATH", f"{defaults['PATH']}:{tmp_path}/cuda 12/bin")
        with monkeypatch.context() as patch:
            for name, value in (defaults | variables).items():
                patch.setenv(name, str(value))
            patch.setattr(probes, "QUICK_PROBES", probes.QUICK_PROBES[:1])
            if not compiling:
                patch.setattr("provision.doctor.diagnosis._run_probe_checks", lambda *arguments: [])
            diagnosis = doctor(**options or {})
        assert all(check.fix for check in diagnosis.checks if check.status == "failed")
        failures = {check.name: check for check in diagnosis.checks if check.status == "failed"}
        assert diagnosis.ok == (not failures)
        return SimpleNamespace(all={check.name: check for check in diagnosis.checks}, failed=failures, whole=diagnosis)

    def install_torch(**extensions):
        shutil.copytree(built / "site", site, dirs_exist_ok=True)
        for package, compile_library in extensions.items():
            (site / package).mkdir()
            shutil.copy(built / f"{compile_library}.so", site / package / f"_C{SUFFIX}")

    return SimpleNamespace(diagnose=diagnose, install_torch=install_torch, site=site, path=defaults["PATH"])


@pytest.fixture
def cuda(real_prefix, tmp_path):
    """A toolkit to break: links to the parts of the real one."""
    home = tmp_path / "cuda 12"
    home.mkdir()
    (home / "nvvm").symlink_to(real_prefix / "cuda/nvvm")
    for name in ("bin", "include", "lib64"):
        (home / name).mkdir()
        for entry in (real_prefix / "cuda" / name).iterdir():
            (home / name / entry.name).symlink_to(entry)
    return home


def write_program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def report_cuda_12_1(cuda, directory):
    """The toolkit's own header, made to be another release's."""
    text = (cuda / "include/cuda_runtime_api.h").read_text()
    directory.mkdir(exist_ok=True, parents=True)
    (directory / "cuda_runtime_api.h").unlink(missing_ok=True)
    (directory / "cuda_runtime_api.h").write_text(re.sub(r"(CUDART_VERSION\s+)12080", r"\g<1>12010", text))


def test_the_command_compiles_with_a_valid_toolkit_and_fails_without_a_gpu(provision, cuda, tmp_path):
    """Also: it needs neither rattler nor uv, and leaves nothing behind."""
    for name in ("rattler", "uv"):
        write_program(tmp_path / "blocked" / f"{name}.py", "raise ImportError")
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "blocked/libcuda.so.1").symlink_to(cuda / "lib64/stubs/libcuda.so")
    variables = dict.fromkeys(("PYTHONPATH", "LD_LIBRARY_PATH"), tmp_path / "blocked")
    variables |= {"PATH": cuda / "bin", "HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp"}
    shown = provision("doctor", "--json", "--deep", "--gpu", "sm_90", "--python", sys.executable, env=variables)
    report = json.loads(shown.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (shown.returncode, report["ok"], report["ran_on_gpu"]) == (1, False, False)
    assert [name for name, check in checks.items() if check["status"] == "failed"] == ["driver"]
    assert "stub" in checks["driver"]["detail"]
    assert checks["driver"]["fix"] == "`unset LD_LIBRARY_PATH`"
    for name in ("kernel", "Thrust", "CUB", "cooperative groups", "fp16"):
        assert checks[f"probe {name}"]["detail"].startswith("compiled, not run")
    used = [entry for entry in (*report["toolkits"], *report["compilers"]) if entry["used"]]
    assert [entry["path"] for entry in used] == [str(cuda), str(cuda / "bin/g++")]
    assert used[0]["version"].startswith("12.8.")
    assert used[1]["version"].startswith("13.")
    assert [*(tmp_path / "home").iterdir(), *(tmp_path / "tmp").iterdir()] == []


def test_with_no_toolkit_a_kernel_runs_through_the_driver(machine):
    diagnosis = machine.diagnose(compiling=True)
    assert (diagnosis.whole.ok, diagnosis.whole.ran_on_gpu) == (True, True)
    assert diagnosis.all["gpu"].detail == "GPU 0 (H100, 9.0), 80 GiB"
    assert diagnosis.all["toolkit"].status == diagnosis.all["probes"].status == "skipped"


def test_the_driver_s_kernel_is_valid_ptx(cuda, tmp_path):
    (tmp_path / "kernel.ptx").write_text(KERNEL % 50)
    subprocess.run([cuda / "bin/ptxas", "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("variables", "name", "evidence", "fix"),
    [
        ({"FAULT": "mismatch"}, "driver", "do not match", "reboot"),
        ({"FAULT": "unknown"}, "driver", "unknown error (999)", "nvidia_uvm"),
        ({"FAULT": "crash"}, "driver", "crashes with SIGSEGV", "reboot"),
        ({"FAULT": "hang"}, "driver", "hangs", "reboot"),
        ({"FAULT": "wrong"}, "driver kernel", "computed 1 of 256 values wrongly", "Xid"),
        ({"FAULT": "full"}, "driver kernel", "out of memory", "nvidia-smi"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "gpu", "hides every GPU; the driver has H100", "unset CUDA_VISIBLE_DEVICES"),
        ({"CUDA_VISIBLE_DEVICES": "3"}, "gpu", "`CUDA_VISIBLE_DEVICES=3`", "unset CUDA_VISIBLE_DEVICES"),
        ({"FAULT": "no-gpu", "SLURM_JOB_ID": 7}, "gpu", "Slurm job", "--gres"),
        ({"FAULT": "no-gpu", "APPTAINER_CONTAINER": "x.sif"}, "gpu", "container was given no GPU", "--nv"),
    ],
)
def test_a_faulty_driver_or_a_hidden_gpu_is_reported(machine, variables, name, evidence, fix):
    diagnosis = machine.diagnose(options={"timeout": 1 if variables.get("FAULT") == "hang" else 20}, **variables)
    assert list(diagnosis.failed) == [name]
    assert not diagnosis.whole.ran_on_gpu
    assert evidence in diagnosis.failed[name].detail
    assert fix in diagnosis.failed[name].fix


def test_a_missing_driver_is_distinguished_from_a_container_without_it(machine, tmp_path):
    write_program(tmp_path / "broken/libcuda.so.1", "")
    write_program(tmp_path / "broken/libnvidia-ml.so.1", "")
    assert "install the NVIDIA driver" in machine.diagnose(LD_LIBRARY_PATH=tmp_path / "broken").failed["driver"].fix
    (tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    (tmp_path / "proc/driver/nvidia/version").write_text(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.90.07  Fri"
    )
    assert "runs driver 550.90.07" in machine.diagnose(LD_LIBRARY_PATH=tmp_path / "broken").failed["driver"].detail
    (tmp_path / ".dockerenv").touch()
    assert "start it with `--gpus all`" in machine.diagnose(LD_LIBRARY_PATH=tmp_path / "broken").failed["driver"].fix


def test_an_old_driver_is_checked_against_the_toolkit_and_torch(machine, cuda):
    machine.install_torch()
    diagnosis = machine.diagnose(FAULT="old", CUDA_HOME=cuda)
    assert list(diagnosis.failed) == ["toolkit and driver", "torch and driver"]
    assert "needs driver 525" in diagnosis.failed["torch and driver"].detail


def test_a_toolkit_with_another_release_s_header_fails_in_name_and_in_fact(machine, cuda):
    report_cuda_12_1(cuda, cuda / "include")
    diagnosis = machine.diagnose(compiling=True, CUDA_HOME=cuda)
    assert list(diagnosis.failed) == ["toolkit parts", "probe kernel"]
    assert f"headers of CUDA 12.1 at {cuda}/include/cuda_runtime_api.h" in diagnosis.failed["toolkit parts"].detail
    assert "does not compile" in diagnosis.failed["probe kernel"].detail
    assert diagnosis.all["slow probes"].status == "skipped"
    assert "Thrust" in diagnosis.all["slow probes"].detail


@pytest.mark.parametrize(
    ("variable", "value", "fix"),
    [
        ("CONDA_PREFIX", "{}", "conda list -p"),
        ("CPATH", "/keep:{}/include/", "`export CPATH=/keep`"),
        ("NVCC_PREPEND_FLAGS", "-O2 -I{}/include", "out of `NVCC_PREPEND_FLAGS`"),
        ("CXXFLAGS", "-isystem {}/include", "out of `CXXFLAGS`"),
    ],
)
def test_headers_that_shadow_the_toolkit_s_are_reported(machine, cuda, tmp_path, variable, value, fix):
    report_cuda_12_1(cuda, tmp_path / "conda/include")
    diagnosis = machine.diagnose(CUDA_HOME=cuda, **{variable: value.format(tmp_path / "conda")})
    assert list(diagnosis.failed) == ["toolkit parts"]
    assert "CUDA 12.1" in diagnosis.failed["toolkit parts"].detail
    assert fix in diagnosis.failed["toolkit parts"].fix


def test_a_mismatched_cub_or_ptxas_is_reported(machine, cuda, tmp_path):
    (tmp_path / "cub-1.10/cub").mkdir(parents=True)
    (tmp_path / "cub-1.10/cub/version.cuh").write_text("#define CUB_VERSION 101000\n")
    write_program(cuda / "bin/ptxas", "echo 'Cuda compilation tools, release 11.5, V11.5.119'")
    parts = machine.diagnose(CUDA_HOME=cuda, CUB_HOME=tmp_path / "cub-1.10").failed["toolkit parts"]
    assert "ptxas 11.5.119" in parts.detail
    assert "cub 1.10.0" in parts.detail
    assert "`unset CUB_HOME`" in parts.fix


@pytest.mark.parametrize("selected_by", ["CC", "CUDAHOSTCXX", "NVCC_CCBIN", "PATH"])
def test_too_new_a_gcc_is_reported_with_one_that_fits(machine, cuda, real_prefix, tmp_path, selected_by):
    real = real_prefix / "cuda/bin"
    newer = write_program(tmp_path / "gcc-15/gcc", f'exec "{real}/gcc" -U__GNUC__ -D__GNUC__=15 "$@"')
    if selected_by == "PATH":
        write_program(cuda / "bin/gcc", f'exec "{newer}" "$@"')
    diagnosis = machine.diagnose(compiling=selected_by == "CC", CUDA_HOME=cuda, **{selected_by: newer, "PATH": real})
    compiler = diagnosis.failed["host compiler"]
    assert re.match(r"CUDA 12\.8\S* cannot use gcc 15\.\d\.\d: nvcc accepts up to 14", compiler.detail)
    assert f"export CC={real}/gcc CXX={real}/g++" in compiler.fix
    if selected_by == "CC":
        assert "unsupported GNU version" in diagnosis.failed["probe kernel"].detail


@pytest.mark.parametrize(
    ("value", "evidence"),
    [("/nowhere", "does not exist"), (":{}", "is a list"), ("{}/bin", "above `bin`"), ("{}/include", "no `bin/nvcc`")],
)
def test_a_wrong_cuda_home_is_reported_with_the_right_one(machine, cuda, value, evidence):
    diagnosis = machine.diagnose(CUDA_HOME=value.format(cuda), PATH=cuda / "bin")
    assert list(diagnosis.failed) == ["CUDA_HOME"]
    assert evidence in diagnosis.failed["CUDA_HOME"].detail
    assert diagnosis.failed["CUDA_HOME"].fix == f"`export CUDA_HOME='{cuda}'`"


def test_relative_paths_and_undecodable_bytes_are_handled(machine, cuda, built, monkeypatch):
    monkeypatch.chdir(cuda)
    shutil.copy(built / "ampere.so", cuda)
    diagnosis = machine.diagnose(
        compiling=True, CUDA_HOME=".", CC="bin/gcc", PYTHONPATH=".", CUDA_VISIBLE_DEVICES="\udcff"
    )
    assert list(diagnosis.failed) == ["gpu", "extension ampere"]
    assert "=?`" in diagnosis.failed["gpu"].detail
    assert diagnosis.all["probe kernel"].detail.startswith("compiled, not run")


def test_a_wrapper_script_that_misleads_torch_is_reported(machine, cuda, tmp_path):
    write_program(tmp_path / "local/nvcc", f'exec "{cuda}/bin/nvcc" "$@"')
    path = f"{tmp_path}/local:{machine.path}:{cuda}/bin"
    assert not machine.diagnose(PATH=path).failed
    machine.install_torch()
    assert machine.diagnose(PATH=path).failed["CUDA_HOME"].fix == f"`export CUDA_HOME='{cuda}'`"


def test_two_toolkits_in_use_at_once_are_reported(machine, cuda, tmp_path):
    machine.install_torch()
    write_program(tmp_path / "bin/nvcc", "echo 'Cuda compilation tools, release 11.5, V11.5.119'")
    assert "`PATH`: CUDA 11.5.119" in machine.diagnose(CUDA_HOME=cuda, PATH=tmp_path / "bin").failed["CUDA_HOME"].detail
    diagnosis = machine.diagnose(PATH=f"{tmp_path}/bin:{machine.path}:{cuda}/bin")
    assert "refuses nvcc 11.5" in diagnosis.failed["torch and toolkit"].detail
    for name in ("torch and toolkit", "toolkit and GPU"):
        assert f"export CUDA_HOME='{cuda}'" in diagnosis.failed[name].fix


@pytest.mark.parametrize(
    ("tool", "body", "name", "evidence"),
    [
        ("nvcc", "exec /bin/sleep 600", "toolkit", "hangs"),
        ("nvcc", "kill -SEGV $$", "toolkit", "crashes with SIGSEGV"),
        ("gcc", "echo 'no cc1plus'; exit 1", "host compiler", "fails with status 1: no cc1plus"),
        ("ptxas", "exit 0", "toolkit parts", "unrecognized output"),
        ("python3", "kill -ABRT $$", "python", "crashes with SIGABRT"),
    ],
)
def test_a_broken_tool_is_one_failed_check(machine, cuda, tool, body, name, evidence):
    write_program(cuda / "bin" / tool, body)
    diagnosis = machine.diagnose(options={"timeout": 3 if "sleep" in body else 20}, PATH=f"{cuda}/bin:{machine.path}")
    assert list(diagnosis.failed) == [name]
    assert evidence in diagnosis.failed[name].detail
    assert diagnosis.whole.ran_on_gpu


@pytest.mark.parametrize(
    ("variables", "name", "evidence"),
    [
        ({"TORCH": "2.9.1+cpu"}, "torch", "CPU-only"),
        ({"TORCH_CODES": "sm_70 sm_86"}, "torch on GPU", "no code for a GPU of architecture 9.0"),
        ({"TORCH_CRASHES": 1}, "torch", "`import torch` crashes with SIGABRT"),
    ],
)
def test_an_unusable_torch_is_reported(machine, variables, name, evidence):
    machine.install_torch()
    diagnosis = machine.diagnose(**variables)
    assert list(diagnosis.failed) == [name]
    assert evidence in diagnosis.failed[name].detail


def test_a_library_shadowed_through_the_library_path_is_reported(machine, built, tmp_path):
    machine.install_torch()
    diagnosis = machine.diagnose(LD_LIBRARY_PATH=f"{built}/old:{built}/driver")
    assert list(diagnosis.failed) == ["torch", "libraries"]
    assert "libnvJitLink" in diagnosis.failed["torch"].detail
    assert f"{built}/old/libnvJitLink.so.12.1.105 shadows" in diagnosis.failed["libraries"].detail
    assert diagnosis.failed["libraries"].fix == f"`export LD_LIBRARY_PATH={built}/driver`"

    shutil.copy(built / "site/nvidia/nvjitlink/lib/libnvJitLink.so.12", tmp_path / "libnvJitLink.so.12.9.86")
    (tmp_path / "libnvJitLink.so.12").symlink_to("libnvJitLink.so.12.9.86")
    diagnosis = machine.diagnose(LD_LIBRARY_PATH=f"{tmp_path}:{built}/driver")
    assert not diagnosis.failed
    assert "12.9.86 is loaded in place of" in diagnosis.all["libraries"].detail


def test_each_extension_that_does_not_fit_is_reported(machine):
    names = ("fits", "portable", "optional", "ampere", "old_abi", "other_torch", "crashes")
    machine.install_torch(**dict(zip(names, names, strict=True)))
    shutil.copy(machine.site / f"old_abi/_C{SUFFIX}", machine.site / "fits/_C.cpython-27mu-x86_64-linux-gnu.so")
    diagnosis = machine.diagnose()
    statuses = [diagnosis.all[f"extension {name}"].status for name in names]
    assert statuses == ["passed", "passed", "skipped", "failed", "failed", "failed", "failed"]
    assert "it has code for 8.0, 8.6, none for 9.0" in diagnosis.failed["extension ampere"].detail
    assert "TORCH_CUDA_ARCH_LIST='9.0'" in diagnosis.failed["extension ampere"].fix
    assert "C++ string ABI" in diagnosis.failed["extension old_abi"].detail
    assert "built for another torch" in diagnosis.failed["extension other_torch"].detail
    assert "ends the process" in diagnosis.failed["extension crashes"].detail
    assert diagnosis.all["torch on GPU"].status == "passed"


def test_a_torchvision_for_another_torch_gets_the_release_that_fits(machine):
    machine.install_torch(torchvision="other_torch")
    assert "torchvision==0.24.1`" in machine.diagnose().failed["extension torchvision"].fix


def test_an_editable_extension_is_checked_against_a_named_gpu(machine, built, tmp_path):
    (tmp_path / "checkout").mkdir()
    shutil.copy(built / "portable.so", tmp_path / f"checkout/mine{SUFFIX}")
    (machine.site / "mine.pth").write_text(str(tmp_path / "checkout"))
    assert not machine.diagnose(options={"gpus": ["12.0"]}).failed
    assert "none for 7.5" in machine.diagnose(options={"gpus": ["sm_75"]}).failed["extension mine"].detail


def test_gpu_code_is_read_as_cuobjdump_reads_it(built, cuda):
    for name, expected in {"ampere": "8.0, 8.6", "portable": "8.0+PTX, 9.0a"}.items():
        codes = read_binary(built / f"{name}.so").codes
        theirs = subprocess.check_output([cuda / "bin/cuobjdump", "-lelf", built / f"{name}.so"], text=True)
        parsed_codes = {code.architecture.replace(".", "") for code in codes if not code.is_ptx}
        assert format_device_codes(codes) == expected
        assert parsed_codes == set(re.findall(r"sm_(\w+)\.cubin", theirs))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-2500, 64), st.binary(min_size=1, max_size=8)), max_size=20), st.floats(0, 2))
def test_a_damaged_binary_is_read_without_an_error(built, changes, length):
    data = bytearray((built / "ampere.so").read_bytes())
    for start in (0, data.find(b"\x50\xed\x55\xba")):
        for offset, junk in changes:
            data[start + offset : start + offset + len(junk)] = junk
    (built / "damaged").write_bytes(data[: int(len(data) * length)])
    assert (binary := read_binary(built / "damaged")) is None or not binary.uses_torch


def test_the_bug_report_names_no_user_and_no_token(machine, tmp_path):
    home = tmp_path / "home"
    variables = {"USER": "ada", "HOME": str(home), "HF_TOKEN": "hf_0123456789"}
    wrong = f"{home}/cuda|/scratch/ada/hf_0123456789/home/bob/https://me:secret@example.org/radar"
    text = format_markdown(machine.diagnose(CUDA_HOME=wrong).whole, variables)
    assert r"`CUDA_HOME=~/cuda\|/scratch/USER/***/home/USER/https://***@example.org/radar`" in text
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines()[2:]} == {5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"python": "/nowhere/python"}, "does not exist"),
        ({"python": DATA}, "is not a Python"),
        ({"gpus": ["ampere"]}, "not a GPU architecture"),
        ({"timeout": float("nan")}, "out of range"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        doctor(**options)
