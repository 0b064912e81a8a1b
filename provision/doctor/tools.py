"""Finds the toolkits and host compilers, and which of them a build would use."""

import enum
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from provision.host import toolkits
from provision.host.compilers import InstalledCompiler, find_compiler_candidates, identify_compiler
from provision.host.toolkits import NVCC, InstalledToolkit
from provision.utils.process import ProcessResult
from provision.utils.threads import open_thread_pool
from provision.utils.versions import parse_version

_MAX_WORKERS = 8


class SelectionSource(enum.Enum):
    VARIABLE = enum.auto()
    PATH = enum.auto()
    DEFAULT = enum.auto()
    NONE = enum.auto()  # builds would find no such tool


class ToolSelection(msgspec.Struct, frozen=True, kw_only=True):
    """A tool that builds use, and the variable or rule that selects it."""

    reason: str
    path: Path  # absolute, since probes are compiled in another directory
    source: SelectionSource = SelectionSource.VARIABLE


class Tools(msgspec.Struct, frozen=True, kw_only=True):
    """Maps each tool's invocation path to its description, or to its failed process.

    Selections are in priority order.
    """

    toolkits: dict[Path, InstalledToolkit | ProcessResult]
    compilers: dict[Path, InstalledCompiler | ProcessResult]
    nvcc_choices: tuple[ToolSelection, ...]
    compiler_choices: tuple[ToolSelection, ...]

    @property
    def toolkit(self) -> InstalledToolkit | None:
        return _get_selected_tool(self.toolkits, self.nvcc_choices)

    @property
    def compiler(self) -> InstalledCompiler | None:
        return _get_selected_tool(self.compilers, self.compiler_choices)

    @property
    def working_toolkits(self) -> list[InstalledToolkit]:
        """Distinct toolkits, newest first."""
        unique_toolkits = {
            toolkit.home: toolkit
            for toolkit in reversed(self.toolkits.values())
            if not isinstance(toolkit, ProcessResult)
        }
        return sorted(unique_toolkits.values(), key=lambda toolkit: parse_version(toolkit.version), reverse=True)

    @property
    def working_compilers(self) -> list[InstalledCompiler]:
        unique_compilers = {
            compiler.installation: compiler
            for compiler in self.compilers.values()
            if not isinstance(compiler, ProcessResult)
        }
        return sorted(
            unique_compilers.values(),
            key=lambda compiler: (compiler.family != "clang", parse_version(compiler.version)),
            reverse=True,
        )


def find_tools(environ: Mapping[str, str], timeout: float) -> Tools:
    nvcc_choices = _find_nvcc_selections(environ)
    with open_thread_pool(_MAX_WORKERS) as workers:
        paths = dict.fromkeys(
            [*(selection.path for selection in nvcc_choices), *toolkits.find_nvcc_candidates(environ)]
        )
        toolkit_futures = {path: workers.submit(toolkits.identify_toolkit, path, environ, timeout) for path in paths}
        compilers = {
            path: workers.submit(identify_compiler, path, environ, timeout)
            for path in find_compiler_candidates(environ)
        }
        tools = Tools(
            toolkits={path: future.result() for path, future in toolkit_futures.items()},
            compilers={},
            nvcc_choices=nvcc_choices,
            compiler_choices=(),
        )
        if not nvcc_choices and tools.working_toolkits:
            newest = ToolSelection(
                reason="nothing points builds to a toolkit",
                path=tools.working_toolkits[0].nvcc,
                source=SelectionSource.NONE,
            )
            tools = msgspec.structs.replace(tools, nvcc_choices=(newest,))
        choices = _find_compiler_selections(tools.toolkit, environ)
        for path in dict.fromkeys(selection.path for selection in choices if selection.path not in compilers):
            compilers = {path: workers.submit(identify_compiler, path, environ, timeout), **compilers}
        compiler_results = {path: compiler.result() for path, compiler in compilers.items()}
    return msgspec.structs.replace(tools, compilers=compiler_results, compiler_choices=choices)


def _get_selected_tool[T](
    query_results: Mapping[Path, T | ProcessResult], choices: Iterable[ToolSelection]
) -> T | None:
    first = next((query_results[choice.path] for choice in choices), None)
    return None if isinstance(first, ProcessResult) else first


def _find_nvcc_selections(environ: Mapping[str, str]) -> tuple[ToolSelection, ...]:
    """In the order of torch's `_find_cuda_home`. CMake takes `CUDACXX`, else the one on `PATH`."""
    homes = (name for name in toolkits.HOME_VARIABLES if environ.get(name))
    candidates = [ToolSelection(reason=f"`{name}`", path=Path(environ[name], "bin", NVCC).absolute()) for name in homes]
    if nvcc := toolkits.find_nvcc_on_path(environ):
        candidates.append(ToolSelection(reason="`PATH`", path=nvcc.absolute(), source=SelectionSource.PATH))
    cudacxx = shutil.which(environ.get("CUDACXX", ""), path=environ.get("PATH", ""))
    if cudacxx and Path(cudacxx).stem == "nvcc":
        candidates.append(ToolSelection(reason="`CUDACXX`", path=Path(cudacxx).absolute()))
    choices = tuple(candidate for candidate in candidates if os.path.isfile(candidate.path))
    default = toolkits.DEFAULT_HOME / "bin" / NVCC
    return choices or (
        (ToolSelection(reason="torch's default", path=default, source=SelectionSource.DEFAULT),)
        if os.path.isfile(default)
        else ()
    )


def _find_compiler_selections(
    toolkit: InstalledToolkit | None, environ: Mapping[str, str]
) -> tuple[ToolSelection, ...]:
    """torch passes `CC` to nvcc, and CMake passes `CUDAHOSTCXX`. With neither, nvcc uses its default."""
    named = {
        f"`{name}`": _resolve_program(environ[name], environ) for name in ("CC", "CUDAHOSTCXX") if environ.get(name)
    }
    if toolkit and toolkit.host_compiler and "`CC`" not in named:
        named["nvcc's own choice"] = toolkit.host_compiler
    default = "cl" if os.name == "nt" else "gcc"
    if not named and (toolkit or shutil.which(default, path=environ.get("PATH", ""))):
        named["`PATH`"] = _resolve_program(default, environ)
    return tuple(
        ToolSelection(reason=reason, path=path.absolute() if os.path.isfile(path) else path)
        for reason, path in named.items()
    )


def _resolve_program(command: str, environ: Mapping[str, str]) -> Path:
    """`CC` may hold a launcher and flags as well: `ccache gcc -pthread`."""
    argv = [command, *(argument for argument in command.split() if not argument.endswith("ccache"))]
    return Path(
        next(filter(None, (shutil.which(argument, path=environ.get("PATH", "")) for argument in argv)), command)
    )
