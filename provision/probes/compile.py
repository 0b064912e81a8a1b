"""Compiling probes with any toolchain."""

import re
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path

import msgspec

from provision.compat import properties, rules
from provision.compat.stack import Stack
from provision.host.machine import count_usable_cores
from provision.probes.catalog import Probe
from provision.standalone.compiler.options import TUNING_VARIABLES, get_tuning_flags
from provision.utils import process
from provision.utils.architectures import can_run_on, format_sm_number
from provision.utils.events import Listener, report_step
from provision.utils.threads import open_thread_pool
from provision.utils.versions import parse_version

_TIMEOUT = 1800
_MAX_JOBS = 8
_FEW_ARCHITECTURES = 4
_MODULE = ("-fPIC", "-fvisibility=hidden")
# As torch.utils.cpp_extension has them.
_TORCH_DEFINES = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")


class TorchPaths(msgspec.Struct, frozen=True, kw_only=True):
    python: Path
    python_include: Path
    package: Path  # the `torch` directory
    flags: tuple[str, ...] = ("-I",)  # for `python`


class Toolchain(msgspec.Struct, frozen=True, kw_only=True):
    """`compiler` is nvcc, or clang++ if the stack says so. Without a `host_compiler` nvcc picks its own."""

    stack: Stack
    architectures: tuple[str, ...]
    cuda_home: Path
    compiler: Path
    host_compiler: Path | None = None
    run_paths: tuple[str, ...] = ()
    portable: bool = False  # needs a static libstdc++, which many systems lack
    torch: TorchPaths | None = None
    variables: dict[str, str]
    timeout: float = _TIMEOUT


class CompiledProbe(msgspec.Struct, frozen=True, kw_only=True):
    """`failure` is the compiler's run, if that failed."""

    probe: Probe
    path: Path
    failure: process.ProcessResult | None = None


def compile_probes(
    probes: Sequence[Probe], toolchain: Toolchain, directory: Path, listener: Listener
) -> list[CompiledProbe]:
    if not probes:
        return []
    title = f"Compiling {len(probes)} probe{'s' * (len(probes) > 1)}"
    with (
        report_step(listener, title, len(probes)) as advance,
        open_thread_pool(min(count_usable_cores(), _MAX_JOBS)) as workers,
    ):
        slowest_first = sorted(
            probes, key=lambda probe: (not probe.script, probe.source.suffix != ".cu", -len(probe.link))
        )
        running = {probe: workers.submit(_compile_probe, probe, toolchain, directory) for probe in slowest_first}
        for done, _ in enumerate(as_completed(running.values()), 1):
            advance(done, None)
    return [running[probe].result() for probe in probes]


def get_output_path(probe: Probe, toolchain: Toolchain, directory: Path) -> Path:
    suffixes = (".exe", ".pyd") if toolchain.stack.os == "windows" else ("", ".so")
    return directory / f"{probe.source.stem}_probe{suffixes[bool(probe.script)]}"


def get_probe_architectures(toolchain: Toolchain) -> tuple[str, ...]:
    """Of a long list, only those are compiled whose GPUs could not run an earlier one's code."""
    names = toolchain.architectures
    if len(names) <= _FEW_ARCHITECTURES:
        return names
    return tuple(name for at, name in enumerate(names) if not any(can_run_on(code, name) for code in names[:at]))


def _compile_probe(probe: Probe, toolchain: Toolchain, directory: Path) -> CompiledProbe:
    directory.mkdir(parents=True, exist_ok=True)
    output = get_output_path(probe, toolchain, directory)
    flags = (
        _get_clang_flags(probe, toolchain)
        if toolchain.stack.cuda_compiler
        else _get_nvcc_flags(probe, toolchain, directory)
    )
    libraries = [*probe.link, *(["dl"] if toolchain.stack.os != "windows" else [])]
    command = [toolchain.compiler, *_get_common_flags(probe, toolchain), probe.source, "-o", output, *flags]
    command += [f"-l{name}" for name in libraries]
    if probe.script and toolchain.stack.os != "windows":
        command += get_tuning_flags([str(toolchain.compiler), str(toolchain.host_compiler)])
    result = process.run_process(
        command, env=TUNING_VARIABLES | toolchain.variables, cwd=directory, timeout=toolchain.timeout
    )
    return CompiledProbe(probe=probe, path=output, failure=None if result.ok else result)


def _get_common_flags(probe: Probe, toolchain: Toolchain) -> list[str | Path]:
    stack = toolchain.stack
    toolkit = rules.find_toolkit(stack.cuda) if stack.cuda else None
    standard = min(17, toolkit.cxx_standard if toolkit else 17)
    flags: list[str | Path] = []
    if stack.cuda:
        flags.append(f"-DPROBE_CUDA={parse_version(stack.cuda).major * 100 + parse_version(stack.cuda).minor}")
    if toolkit and toolkit.verified and toolkit.cub:
        flags.append(f"-DPROBE_CUB={parse_version(toolkit.cub).major * 1000 + parse_version(toolkit.cub).minor}")
    if probe.script and (torch := toolchain.torch):
        standard = max(standard, properties.get_cxx_standard(stack))
        flags += [f"-D__CUDA_NO_{name}__" for name in _TORCH_DEFINES]
        flags += [
            f"-D_GLIBCXX_USE_CXX11_ABI={properties.get_cxx11_abi(stack)}",
            "-shared",
            f"-L{torch.package / 'lib'}",
        ]
        flags += [f"-I{torch.package / 'include'}", f"-I{torch.python_include}"]
        if stack.os == "windows":
            flags.append(f"-L{torch.python_include.with_name('libs')}")
    return [f"-std=c++{standard}", *flags, *properties.get_cuda_flags(stack)]


def _get_nvcc_flags(probe: Probe, toolchain: Toolchain, directory: Path) -> list[str | Path]:
    codes = map(format_sm_number, get_probe_architectures(toolchain))
    flags: list[str | Path] = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
    flags += ["-Wno-deprecated-gpu-targets", *(["--expt-relaxed-constexpr"] if probe.script else [])]
    if toolchain.host_compiler:
        flags += ["-ccbin", toolchain.host_compiler]
    if toolchain.stack.os == "windows":
        return [*flags, "-Xcompiler=/MD,/EHsc"]
    # In a file, since nvcc passes its arguments to a shell.
    linking = directory / f"{probe.source.stem}.flags"
    linking.write_text(
        " ".join(re.sub(r"([\\\s'\"])", r"\\\1", flag) for flag in _get_linker_flags(probe, toolchain)), "utf-8"
    )
    return [*flags, f"-Xcompiler={','.join(_MODULE) + ',' if probe.script else ''}@{linking.name}"]


def _get_clang_flags(probe: Probe, toolchain: Toolchain) -> list[str | Path]:
    home, on_windows = toolchain.cuda_home, toolchain.stack.os == "windows"
    flags: list[str | Path] = [f"-I{home / 'include'}", "-isystem", home / "include/cccl"]
    if probe.source.suffix == ".cu":
        flags += [
            f"--cuda-path={home}",
            *(
                f"--cuda-gpu-arch=sm_{format_sm_number(architecture)}"
                for architecture in get_probe_architectures(toolchain)
            ),
        ]
    flags += [f"-L{home / ('lib/x64' if on_windows else 'lib64')}", "-lcudart_static"]
    if on_windows:
        return flags
    return [*flags, *(_MODULE if probe.script else ()), "-lrt", "-pthread", *_get_linker_flags(probe, toolchain)]


def _get_linker_flags(probe: Probe, toolchain: Toolchain) -> list[str]:
    """A program that needs no CUDA library carries its C++ library, so that a bundle runs on any machine."""
    static = ["-static-libstdc++"] if toolchain.portable and not probe.script and not probe.link else []
    return ["-Wl,-s", *static, *(f"-Wl,-rpath={path}" for path in toolchain.run_paths)]
