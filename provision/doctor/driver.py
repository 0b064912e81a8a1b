"""Checks the driver and the GPUs as the kernel module, NVML and CUDA report them."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from provision.doctor.results import (
    format_exit_status,
    format_path_removal,
    make_explained_check,
    make_failed_check,
    make_passed_check,
    make_skipped_check,
)
from provision.explain import get_generic_fix
from provision.explain.log_stack import format_driver_api_version
from provision.host.compilers import split_search_path
from provision.host.machine import Machine, detect_glibc, detect_platform
from provision.host.scripts import run_script
from provision.utils.checks import Check

ROOT = Path("/")
KERNEL_CHECK = "driver kernel"
_STUB, _NO_DEVICE, _MISMATCHES = 34, 100, (803, 804)


class Device(msgspec.Struct, frozen=True, kw_only=True):
    """A GPU that CUDA enumerates. `failure` is the reason why it did not run a kernel."""

    index: int
    name: str
    architecture: str
    exclusive: bool = False  # it serves one process at a time
    failure: str | None = None

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.architecture})"


class Driver(msgspec.Struct, frozen=True, kw_only=True):
    """`status` is that of `cuInit`; `api` is the newest CUDA that the driver was made for, such as 12080."""

    library: str | None = None
    api: int = 0
    status: int | None = None
    problem: str | None = None
    gpus: tuple[Device, ...] = ()
    crashed: bool = False


def query_nvml(environ: Mapping[str, str], timeout: float) -> Machine:
    answer = _run_query("nvml", Machine, environ, timeout)
    if isinstance(answer, str):
        return Machine(
            platform=detect_platform(), glibc=detect_glibc(), driver_problem=f"it {answer}", nvml_crashed=True
        )
    return answer


def query_cuda(environ: Mapping[str, str], timeout: float) -> Driver:
    answer = _run_query("cuda", Driver, environ, timeout)
    return Driver(problem=f"loading the driver {answer}", crashed=True) if isinstance(answer, str) else answer


def check_driver(machine: Machine, driver: Driver, environ: Mapping[str, str]) -> Iterator[Check]:
    health = _check_driver_health(machine, driver, environ)
    yield health
    if driver.gpus:
        yield make_passed_check("gpu", _format_visible_gpus(machine, driver, environ))
    elif health.status == "failed":
        cards = ", ".join(gpu.name for gpu in machine.gpus) or f"{_count_pci_gpus()} on the PCI bus"
        yield make_skipped_check("gpu", f"no GPU is usable without a driver; NVIDIA GPUs here: {cards}")
    else:
        yield _report_hidden_gpus(machine, environ)
    if faulty_gpus := [gpu for gpu in driver.gpus if gpu.failure]:
        fix = "`nvidia-smi` shows whether it is full or taken, and `dmesg | grep Xid` whether it is faulty"
        yield make_failed_check(KERNEL_CHECK, "\n".join(f"on {gpu}: {gpu.failure}" for gpu in faulty_gpus), fix)
    elif driver.gpus:
        yield make_passed_check(KERNEL_CHECK, f"right on {', '.join(map(str, driver.gpus))}")
    else:
        yield make_skipped_check(KERNEL_CHECK, "not run: no GPU is usable")


def _run_query[T](interface: str, shape: type[T], environ: Mapping[str, str], timeout: float) -> T | str:
    python_path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    script, request = Path(__file__).with_name("driver_script.py"), {"interface": interface}
    result = run_script(
        [sys.executable, "-B"], script, request, env={**environ, "PYTHONPATH": python_path}, timeout=timeout
    )
    return (
        msgspec.convert(result.records["result"], shape)
        if "result" in result.records
        else format_exit_status(result.process)
    )


def _check_driver_health(machine: Machine, driver: Driver, environ: Mapping[str, str]) -> Check:
    module = _read_kernel_module_version()
    if driver.crashed:
        return make_failed_check("driver", str(driver.problem), get_generic_fix("driver-unusable"))
    if not driver.library:
        return _report_missing_driver(driver, module or machine.driver, environ)
    if driver.status == _STUB:
        fix = _get_library_path_fix(driver.library, environ) or "remove the link to it, and install the NVIDIA driver"
        return make_failed_check(
            "driver", f"`libcuda.so.1` is the toolkit's stub, not the driver's: {driver.library}", fix
        )
    if driver.status in _MISMATCHES or "mismatch" in (machine.driver_problem or ""):
        error_text = driver.problem if driver.status in _MISMATCHES else f"NVML: {machine.driver_problem}"
        detail = (
            f"the kernel's driver {module or 'version'} and its libraries do not match ({driver.library}): {error_text}"
        )
        # A forward-compatibility copy is the cause only if CUDA itself refuses to start.
        removal = (
            _get_library_path_fix(driver.library, environ) if driver.status and "compat" in driver.library else None
        )
        return make_failed_check("driver", detail, removal or get_generic_fix("driver-library-mismatch"))
    if driver.status not in (0, _NO_DEVICE):
        return make_explained_check(
            "driver", "CUDA cannot start", str(driver.problem), get_generic_fix("driver-unusable")
        )
    if machine.nvml_crashed:
        return make_failed_check(
            "driver", f"asking NVML failed: {machine.driver_problem}", get_generic_fix("driver-unusable")
        )
    if not driver.gpus and not (module or machine.driver):
        return _report_missing_driver(driver, None, environ)
    module_version = module or machine.driver or "of unknown version"
    return make_passed_check(
        "driver",
        f"driver {module_version}, made for CUDA up to {format_driver_api_version(driver.api)} ({driver.library})",
    )


def _report_missing_driver(driver: Driver, module: str | None, environ: Mapping[str, str]) -> Check:
    if container := _get_container_fix(environ):
        return make_failed_check(
            "driver", f"no NVIDIA driver is visible in this container: {driver.problem}", container
        )
    if module:
        detail = f"the kernel runs driver {module}, but its library does not load: {driver.problem}"
        return make_failed_check(
            "driver", detail, f"install the driver's libraries of version {module}, then `sudo ldconfig`"
        )
    if driver.library:
        fix = "`sudo modprobe nvidia`; if that fails, reinstall the driver for this kernel"
        return make_failed_check(
            "driver", f"the driver is installed ({driver.library}), but the kernel has not loaded it", fix
        )
    return make_failed_check(
        "driver", f"no NVIDIA driver is installed: {driver.problem}", get_generic_fix("driver-missing")
    )


def _format_visible_gpus(machine: Machine, driver: Driver, environ: Mapping[str, str]) -> str:
    memory = {gpu.name: f", {gpu.memory / 2**30:.0f} GiB" for gpu in machine.gpus if gpu.memory}
    lines = [f"{gpu}{memory.get(gpu.name, '')}" for gpu in driver.gpus]
    if (hidden := len(machine.gpus) - len(driver.gpus)) > 0 and "CUDA_VISIBLE_DEVICES" in environ:
        lines.append(f"`CUDA_VISIBLE_DEVICES={environ['CUDA_VISIBLE_DEVICES']}` hides {hidden} more")
    return "\n".join(lines)


def _report_hidden_gpus(machine: Machine, environ: Mapping[str, str]) -> Check:
    scheduler_hint = "ask the scheduler for one: `srun --gres=gpu:1 ...`" if "SLURM_JOB_ID" in environ else None
    if (visible_devices := environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = ", ".join(gpu.name for gpu in machine.gpus)
        detail = f"`CUDA_VISIBLE_DEVICES={visible_devices}` hides every GPU" + (
            f"; the driver has {names}" if names else ""
        )
        unset = "`set CUDA_VISIBLE_DEVICES=`" if os.name == "nt" else "`unset CUDA_VISIBLE_DEVICES`"
        return make_failed_check("gpu", detail, scheduler_hint or unset)
    if scheduler_hint:
        return make_failed_check("gpu", "this Slurm job was given no GPU", scheduler_hint)
    if container := _get_container_fix(environ):
        container_devices = environ.get("NVIDIA_VISIBLE_DEVICES")
        variable_suffix = "" if container_devices is None else f" (`NVIDIA_VISIBLE_DEVICES={container_devices}`)"
        return make_failed_check("gpu", f"this container was given no GPU{variable_suffix}", container)
    detail = f"CUDA shows no GPU; NVML has {len(machine.gpus)}, and the PCI bus {_count_pci_gpus()}"
    return make_failed_check(
        "gpu", detail, "check that you may open `/dev/nvidia*`, and with MIG that an instance exists"
    )


def _get_container_fix(environ: Mapping[str, str]) -> str | None:
    """The fix that exposes a GPU to this container, or None outside a container."""
    if "APPTAINER_CONTAINER" in environ or "SINGULARITY_CONTAINER" in environ:
        return "start it with `--nv`"
    if "KUBERNETES_SERVICE_HOST" in environ:
        return "give the pod `resources.limits: {nvidia.com/gpu: 1}`"
    if (ROOT / "run/.containerenv").exists():
        return "start it with `--device nvidia.com/gpu=all`"
    if (ROOT / ".dockerenv").exists():
        return "start it with `--gpus all`, on a host that has the driver and the NVIDIA Container Toolkit"
    return None


def _get_library_path_fix(library: str, environ: Mapping[str, str]) -> str | None:
    directories = split_search_path(environ, "LD_LIBRARY_PATH")
    shadowing_directories = [
        directory
        for directory in directories
        if os.path.realpath(directory / "libcuda.so.1") == os.path.realpath(library)
    ]
    return (
        format_path_removal("LD_LIBRARY_PATH", environ["LD_LIBRARY_PATH"], shadowing_directories)
        if shadowing_directories
        else None
    )


def _read_kernel_module_version() -> str | None:
    with suppress(OSError):
        match = re.search(r"\s(\d{3}\.\d+(?:\.\d+)?)\s", (ROOT / "proc/driver/nvidia/version").read_text())
        return match and match[1]
    return None


def _count_pci_gpus() -> int:
    cards = 0
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):  # NVIDIA's vendor number, and the class of display controllers
            cards += (device / "vendor").read_text()[:6] + (device / "class").read_text()[:4] == "0x10de0x03"
    return cards
