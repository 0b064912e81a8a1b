"""Compiles object files incrementally with ninja, in a persistent build directory."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ..compiler import siblings
from ..compiler.launch import is_plain_compile
from ..compiler.overlay import Request, merge_requests
from ..compiler.split_points import PCH_COST_FACTOR, find_best_split, replace_prefix_with_pch
from .commands import Command, get_gcc_options, remove_preprocessor_flags
from .recorder import HEADER_LIST_VARIABLE

COMPILE_STATUS = "[compiled %f/%t] "


class ObjectStore:
    def __init__(self, directory: Path, jobs: int, nvcc_has_threads: bool) -> None:
        self.directory = directory
        self.jobs = jobs
        self.nvcc_has_threads = nvcc_has_threads
        self.shared = directory / "shared"  # precompiled headers, which are valid for one build only
        directory.mkdir(parents=True, exist_ok=True)
        _lock_directory(directory)
        for mark in directory.glob("*.busy"):  # ninja could treat the output of a killed command as complete
            with suppress(FileNotFoundError):
                mark.with_suffix("").unlink()
            mark.unlink()

    def compile(self, commands: Sequence[Command]) -> dict[Command, Path]:
        """Bring each command's object up to date. Raises CalledProcessError if one does not compile."""
        representatives = self._deduplicate_commands(list(dict.fromkeys(commands)))
        # Longest first, so that no core waits for one last long file.
        order = sorted(
            set(representatives.values()),
            key=lambda pending: (not pending.is_nvcc, -_get_file_size(pending.source), pending),
        )
        shutil.rmtree(self.shared, ignore_errors=True)
        try:
            new = [command for command in order if not self._get_output_path(command, ".o").exists()]
            # With idle cores, waiting for a header costs more than it saves.
            candidates = new if len(new) >= 3 * self.jobs and not is_plain_compile() else []
            edges, prerequisites = self._share_headers(candidates)
            prerequisites.update(self._plan_siblings(candidates))
            self._run_ninja(
                [*edges, *(self._format_object_edge(pending, prerequisites.get(pending)) for pending in order)],
                COMPILE_STATUS,
            )
        finally:
            shutil.rmtree(self.shared, ignore_errors=True)
        return {
            command: self._get_output_path(representative, ".o") for command, representative in representatives.items()
        }

    def link(self, commands: Sequence[Command], packages: str) -> dict[Command, Path]:
        """Bring libraries up to date. `packages` stands for the environment's files, which ninja does not watch."""
        outputs = {command: self._get_output_path(command, ".so") for command in commands}
        edges = []
        for command, output in outputs.items():
            objects = " ".join(
                _escape_ninja(argument) for argument in command.argv if argument.startswith(str(self.directory))
            )
            line = f"{_format_command(command, '-o', output)} && : {packages}"
            edges.append(_format_edge(output, objects, line) + "  depfile =\n")
        try:
            self._run_ninja(edges, "[linked %f/%t] ")
        except subprocess.CalledProcessError:  # setuptools retries the link, and reports the error
            return {}
        return outputs

    def _deduplicate_commands(self, commands: Sequence[Command]) -> dict[Command, Command]:
        """Each command, or another that gives the same object: one whose other macros make no difference.

        Projects often list one source in several modules, and torch defines each module's name for all its files.
        """
        alike = defaultdict(list)
        for command in commands:
            if not command.is_nvcc and not {"-g3", "-ggdb3"}.intersection(command.argv):  # those record macros
                alike[remove_preprocessor_flags(command)].append(command)
        suspects = [command for group in alike.values() for command in _list_possible_duplicates(group)]
        self._preprocess(suspects)
        first: dict[tuple[Command, bytes], Command] = {}
        representatives = {command: command for command in commands}
        for command in suspects:
            text = hashlib.sha256(self._get_output_path(command, ".ii").read_bytes()).digest()
            representatives[command] = first.setdefault((remove_preprocessor_flags(command), text), command)
        return representatives

    def _share_headers(self, commands: Sequence[Command]) -> tuple[list[str], dict[Command, Path]]:
        """The edges that precompile headers, and which header each command has to wait for."""
        alike = defaultdict(list)
        for command in commands:
            options = get_gcc_options(command)
            if options and not _uses_launcher(command):
                alike[options].append(command)
        groups = {options: group for options, group in alike.items() if len(group) > PCH_COST_FACTOR}
        self._preprocess([command for group in groups.values() for command in group])
        edges, waits = [], {}
        for options, group in groups.items():
            texts = {self._get_output_path(command, ".ii"): command for command in group}
            offsets = find_best_split(list(texts), sys.prefix)
            if not offsets:
                continue
            self.shared.mkdir(exist_ok=True)
            header, precompiled = (
                self._get_output_path(options, ".h", self.shared),
                self._get_output_path(options, ".gch", self.shared),
            )
            for path, offset in offsets.items():
                text = path.read_bytes()
                header.write_bytes(text[:offset])
                (self.shared / path.name).write_bytes(replace_prefix_with_pch(text, offset, precompiled))
                read = Path(f"{path}.d").read_bytes()
                (self.shared / f"{path.name}.d").write_bytes(read.replace(b".ii:", b".o:", 1))
                waits[texts[path]] = precompiled
            line = _format_command(options, "-fpreprocessed", "-x", "c++-header", header, "-o", precompiled)
            edges.append(_format_edge(precompiled, _escape_ninja(header), f"{line} || true"))
        return edges, waits

    def _plan_siblings(self, commands: Sequence[Command]) -> dict[Command, Path]:
        """Group the files that use torch. Return the object that each waits for, whose compile writes the header."""
        groups: dict[tuple[Command, str], dict[Command, Request]] = defaultdict(dict)
        for command in filter(_uses_launcher, commands):
            options = get_gcc_options(command)
            with suppress(OSError):
                description = options and siblings.describe_command(command.argv, Path(command.directory))
                if options and description:
                    groups[options, description[0]][command] = description[1]
        waits = {}
        for group in groups.values():
            if len(group) >= siblings.MIN_GROUP_SIZE:
                self.shared.mkdir(exist_ok=True)
                request, writer = merge_requests(list(group.values())), list(group)[-1]  # the shortest
                for command in group:
                    plan = siblings.Plan(request, command == writer)
                    siblings.write_plan(self.shared, self._get_output_path(command, ".o"), plan)
                    if command != writer:
                        waits[command] = self._get_output_path(writer, ".o")
        return waits

    def _format_object_edge(self, command: Command, prerequisite: Path | None) -> str:
        """Its line is the same with and without a precompiled header, or ninja would see a change."""
        output = self._get_output_path(command, ".o")
        line = _format_command(_add_launcher(command), "-MD", "-MF", f"{output}.d", "-o", output)
        options = get_gcc_options(command)
        if options and not _uses_launcher(command):
            remainder_path = self._get_output_path(command, ".ii", self.shared)
            steps = (["test", "-e", str(remainder_path)], ["cp", f"{remainder_path}.d", f"{output}.d"])
            line = (
                " && ".join(
                    [
                        *map(_join_arguments, steps),
                        _format_command(options, remainder_path, "-o", output),
                    ]
                )
                + f" || ({line})"
            )
        order_only = f" || {_escape_ninja(prerequisite)}" if prerequisite else ""
        return _format_edge(output, _escape_ninja(command.source) + order_only, line)

    def _preprocess(self, commands: Sequence[Command]) -> None:
        edges = []
        for command in commands:
            output = self._get_output_path(command, ".ii")
            line = _format_command(
                _add_launcher(command), "-E", "-MD", "-MF", f"{output}.d", "-MQ", output, "-o", output
            )
            edges.append(_format_edge(output, _escape_ninja(command.source), line))
        self._run_ninja(edges, "[preprocessed %f/%t] ")

    def _get_output_path(self, command: Command, suffix: str, directory: Path | None = None) -> Path:
        return (directory or self.directory) / (hashlib.sha256(ascii(command).encode()).hexdigest()[:16] + suffix)

    def _run_ninja(self, edges: Iterable[str], status: str) -> None:
        body = "".join(edges)
        if not body:
            return
        manifest = self.directory / "build.ninja"
        rule = f"builddir = {_escape_ninja(self.directory)}\nrule run\n  command = $line\n  depfile = $out.d\n"
        manifest.write_bytes(os.fsencode(rule + body))
        sys.stdout.flush()
        ninja = ["ninja", "-v", "-j", str(self.jobs), "-f", str(manifest)]
        variables = {**os.environ, "NINJA_STATUS": status}
        variables.pop(HEADER_LIST_VARIABLE, None)
        if status == COMPILE_STATUS:
            waiting = subprocess.run([*ninja, "-n"], env=variables, capture_output=True).stdout.count(b"[compiled ")
            threads = self.jobs // max(waiting, 1)
            if waiting >= siblings.MIN_GROUP_SIZE:
                variables[siblings.DIRECTORY_VARIABLE] = str(self.shared)
            if threads > 1 and self.nvcc_has_threads:  # idle cores compile a file's other architectures
                variables["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} --threads={threads}"
        # The compilers must inherit the locks on the work directory.
        subprocess.run(ninja, env=variables, check=True, close_fds=False)


def _list_possible_duplicates(commands: Sequence[Command]) -> list[Command]:
    """Preprocessing takes seconds, so skip the commands that differ in a macro that their source tests."""
    if len(commands) < 2 or not os.path.exists(commands[0].source):
        return []
    conditions = re.findall(rb"(?m)^[ \t]*#[ \t]*(?:el)?if.*", Path(commands[0].source).read_bytes())
    tested = {f"-D{name}" for name in re.findall(r"\w+", os.fsdecode(b" ".join(conditions)))}
    keys = [{argument for argument in command.argv if argument.partition("=")[0] in tested} for command in commands]
    return [command for command, key in zip(commands, keys) if keys.count(key) > 1]


@functools.lru_cache(maxsize=None)
def _lock_directory(directory: Path) -> None:
    """Wait for the compilers of an interrupted build. The lock ends when its last inheriting process exits."""
    import fcntl

    descriptor = os.open(directory / "turn.lock", os.O_CREAT | os.O_WRONLY, 0o644)
    os.set_inheritable(descriptor, True)
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def _add_launcher(command: Command) -> Command:
    package = Path(__file__).parent.with_name("compiler")
    launcher = (sys.executable, "-I", "-S", str(package), os.path.join(sys.prefix, "provision-meta", "compiler-cache"))
    return command._replace(argv=(*launcher, *command.argv)) if _uses_launcher(command) else command


def _uses_launcher(command: Command) -> bool:
    """Any other file compiles in too short a time to pay for the launcher's start."""
    uses_torch = any(argument.endswith("torch/include") for argument in command.argv)
    return not is_plain_compile() and (uses_torch or command.is_nvcc)


def _format_command(command: Command, *extra_inputs: object) -> str:
    return f"cd {shlex.quote(command.directory)} && {_join_arguments([*command.argv, *map(str, extra_inputs)])}"


def _join_arguments(argv: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, argv))


def _format_edge(output: Path, inputs: str, line: str) -> str:
    mark = shlex.quote(f"{output}.busy")
    line = f": > {mark} && ({line}) && rm {mark}"
    return f"build {_escape_ninja(output)}: run {inputs}\n  line = {_escape_ninja(line)}\n"


def _escape_ninja(text: object) -> str:
    return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _get_file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
