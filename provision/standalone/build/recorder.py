"""Records the files and variables that a build reads, through Python's audit hook and compiler dependency files."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

HEADER_LIST_VARIABLE = "SUNPRO_DEPENDENCIES"  # gcc appends the headers that it read to this file
_TOOLCHAIN = re.compile(r"(.*-)?(nvcc|gcc|g\+\+|cc|c\+\+|ld|ar|ranlib|strip|clang|clang\+\+)(-\d+)?")
# Their output depends on the machine or on the git history, which is part of the cache key.
_QUERY_PROGRAMS = ("true", "which", "uname", "file", "ldconfig", "lsb_release", "nvidia-smi", "hipconfig", "git")
_VERSION_OPTIONS = {"--version", "-V", "-dumpversion", "-dumpfullversion"}
_PROCESS_EVENTS = ("os.fork", "os.exec", "os.spawn", "os.posix_spawn")
_SOURCE_FILE = re.compile(r".*\.(c|cc|cpp|cxx|cu)")


class _IteratedName(str):
    """A variable name that came from iterating over `os.environ`."""


class Recorder:
    def __init__(self) -> None:
        self.report_directory = ""
        self.paths: dict[str, set[str]] = {"read": set(), "listed": set(), "stat": set(), "write": set()}
        self.variables: set[str] = set()
        self.depfiles: dict[str, str] = {}  # path -> working directory of its command
        self.unobserved: str | None = None

    def start(self, report_directory: str) -> None:
        self.report_directory = report_directory
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(self._handle_event)
        else:
            self.unobserved = "Python 3.7, which has no audit hook"
        self._patch_stat()
        self._patch_environ()

    def write_report(self) -> None:
        report = {kind: sorted(paths) for kind, paths in self.paths.items()}
        details = {"variables": sorted(self.variables), "depfiles": self.depfiles, "unobserved": self.unobserved}
        with open(os.path.join(self.report_directory, "report.json"), "w") as file:
            json.dump({**report, **details}, file)

    def record_arguments(self, directory: str, argv: Sequence[str]) -> None:
        """Record the files that a compiler or linker command names, and the candidates for each `-l`."""
        tokens = [token for argument in argv[1:] for token in re.split("[,=]", argument) if token]
        libraries: list[str] = []
        search_path = os.environ.get("LIBRARY_PATH", "").split(os.pathsep)
        for previous, token in zip(["", *tokens], tokens):
            option, value = (token[:2], token[2:]) if token[:2] in ("-I", "-L", "-l") else (previous, token)
            if not value or value.startswith("-") or option in ("-D", "-rpath", "-rpath-link"):
                continue
            path = os.path.join(directory, value)
            if option in ("-o", "-MF"):
                self.paths["write"].add(path)
            elif option == "-l":
                libraries += [value[1:]] if value[0] == ":" else [f"lib{value}.so", f"lib{value}.a"]
            elif option == "-L":
                search_path.append(path)
            elif option in ("-I", "-isystem"):  # a new header there could shadow another
                self.paths["listed"].add(path)
            elif value.startswith("@") or option in ("-optf", "--options-file"):
                self.unobserved = f"`{os.path.basename(argv[0])}` with a response file"
            elif os.access(path, os.F_OK) and not token.startswith("-"):
                self.paths["read"].add(path)
        self.paths["read"].update(os.path.join(path, name) for path in search_path if path for name in libraries)

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._record_path("write" if arguments[2] & (os.O_WRONLY | os.O_TRUNC) else "read", arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            if not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
                self._record_path("listed", arguments[0] or ".")
        elif event == "subprocess.Popen":
            _, argv, directory, variables = arguments
            argv = [argv] if isinstance(argv, (str, bytes)) else argv
            self._record_command(list(map(os.fsdecode, argv)), os.fsdecode(directory or "."), variables)
        elif event == "os.system":
            self._record_command(["/bin/sh", "-c", os.fsdecode(arguments[0])], ".", None)
        elif event in _PROCESS_EVENTS and sys._getframe(1).f_globals.get("__name__") != "subprocess":
            self.unobserved = f"a process started by `{event}`"

    def _record_path(self, kind: str, path: object) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            self.paths[kind].add(os.path.join(os.getcwd(), os.fsdecode(path)))

    def _record_command(self, argv: list[str], directory: str, variables: Any) -> None:
        is_shell_command = argv[:2] == ["/bin/sh", "-c"]  # it may be a builtin, such as `.`
        if is_shell_command and not re.search(r"[;&|<>$`*?(\n]", argv[2]):
            argv = shlex.split(argv[2]) or ["true"]
        program, directory = os.path.basename(argv[0]), os.path.abspath(directory)
        is_intercepted_ninja = program == "ninja" and _is_internal_call()
        if program in _QUERY_PROGRAMS or is_intercepted_ninja or (argv[1:] and _VERSION_OPTIONS.issuperset(argv[1:])):
            return
        search_path = os.pathsep.join(os.get_exec_path(variables))
        if program == argv[0] and not is_shell_command and not shutil.which(program, path=search_path):
            return  # its only input is its absence, which the lookup has recorded
        if not _TOOLCHAIN.fullmatch(program):
            self.unobserved = f"`{program}`"
            return
        self.record_arguments(directory, argv)
        if not any(map(_SOURCE_FILE.fullmatch, argv)):
            return
        uses_clang = "clang" in program or (program == "nvcc" and "clang" in os.environ.get("NVCC_CCBIN", ""))
        if "-MD" in argv and "-MF" in argv[:-1]:
            self.depfiles[os.path.join(directory, argv[argv.index("-MF") + 1])] = directory
        elif uses_clang or (program != "nvcc" and any(argument.startswith("-M") for argument in argv)):
            self.unobserved = f"`{program}` without a dependency file"
        else:
            depfile = os.path.join(self.report_directory, f"{len(self.depfiles)}.d")
            self.depfiles[depfile] = directory
            (os.environ if variables is None else variables)[HEADER_LIST_VARIABLE] = f"{depfile} target"

    def _patch_stat(self) -> None:
        """`os.stat`, which `os.path.exists` calls, raises no audit event."""
        original_stat = os.stat

        def stat(path: Any, **options: Any) -> os.stat_result:
            self._record_path("stat", path)
            return original_stat(path, **options)

        for capability in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if original_stat in capability:
                capability.add(stat)
        os.stat = stat

    def _patch_environ(self) -> None:
        recorded_names = self.variables

        class RecordingEnviron(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                # A library copies all variables only to pass them to a subprocess.
                if not isinstance(name, _IteratedName):
                    recorded_names.add(os.fsdecode(name))
                elif _is_project_call():
                    recorded_names.add("*")
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                return map(_IteratedName, super().__iter__())

        os.environ.__class__ = RecordingEnviron


def _walk_caller_files() -> Iterator[str]:
    """The files of the calling frames, innermost first, without this module and the standard library."""
    frame: Any = sys._getframe()
    standard_library = os.path.dirname(os.__file__)
    while frame:
        path = frame.f_code.co_filename
        if path != __file__ and not path.startswith("<frozen") and os.path.dirname(path) != standard_library:
            yield path
        frame = frame.f_back


def _is_internal_call() -> bool:
    return os.path.dirname(next(_walk_caller_files(), "")) == os.path.dirname(__file__)


def _is_project_call() -> bool:
    return not next(_walk_caller_files(), "").startswith((sys.prefix + os.sep, os.path.dirname(__file__)))


recorder = Recorder()
