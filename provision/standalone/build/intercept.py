"""Intercepts the compiler commands of setuptools, and leaves the rest of the build to it.

`build_ext` builds modules sequentially, and their files too unless torch uses ninja. A dry run over all modules first
records the commands. They then run in parallel, and the real pass copies the finished objects.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .commands import (
    Command,
    add_flags,
    is_confined_to_prefix,
    is_library_link,
    is_single_file_compile,
    raise_cxx_standard,
    redirect_sources,
    resolve_include_flags,
    restrict_architectures,
    split_output,
)
from .dry_run import BlockedEffect, EffectGuard, run_in_child
from .objects import ObjectStore
from .recorder import recorder
from .windows import adapt_extensions


def patch_build_ext(settings: dict[str, Any]) -> None:
    import setuptools.command.build_ext  # first, because it selects the distutils implementation

    # isort: split
    from distutils.command.build_ext import build_ext

    default_build_extension = setuptools.command.build_ext.build_ext.build_extension
    original = build_ext.build_extensions

    def build_extensions(command: Any) -> None:
        if os.name == "nt":
            adapt_extensions(command, settings)
            original(command)
            return
        command.parallel = None
        command.force = True  # setuptools does not track headers
        if settings["editable"]:  # the default is a new temporary directory, which would change every command
            command.build_temp = os.path.join(settings["objects"], "temp")
        compiler = CompilerProxy(command.compiler, settings)
        if type(command).build_extension is default_build_extension:
            compiler.prepare(command, EffectGuard())
        elif len(command.extensions) > 1:  # it may change flags or make files, which must happen only once
            run_in_child(lambda guard: compiler.prepare(command, guard))
        target = command.compiler
        with _patch_attribute(target, "compile", compiler.compile), _patch_attribute(target, "link", compiler.link):
            original(command)

    build_ext.build_extensions = build_extensions


class CompilerProxy:
    """Replaces the `compile` and `link` methods of setuptools' compiler."""

    def __init__(self, original: Any, settings: dict[str, Any]) -> None:
        self.real_compile, self.real_link = original.compile, original.link
        self.settings = settings
        self.objects = ObjectStore(Path(settings["objects"]), settings["jobs"], settings["nvcc_has_threads"])
        self.ready: dict[Command, Path] = {}
        self.pending: list[tuple[Command, str]] = []
        self.device_links: list[Command] = []
        self.sources: dict[str, Command] = {}  # object path -> the last command that wrote it
        self.linked: dict[Command, Path] = {}
        self.database: list[dict[str, object]] = []

    def prepare(self, command: Any, guard: EffectGuard) -> None:
        from setuptools.extension import Library

        planned: list[Command] = []
        links: list[tuple[Command, dict[str, Command]]] = []

        def record_link(directory: str, argv: list[str]) -> bool:
            if is_library_link(argv):
                links.append((split_output(directory, argv)[0], dict(self.sources)))
            return "-o" in argv

        @guard.set_blocking(False)
        def record_compile(*arguments: Any, **options: Any) -> Any:
            objects = _intercept_subprocesses(self.real_compile, self._intercept_command)(*arguments, **options)
            planned.extend(batch for batch, _ in self.pending)
            self.pending, self.device_links = [], []
            return objects

        link = guard.set_blocking(False)(_intercept_subprocesses(self.real_link, record_link))
        with _patch_attribute(command.compiler, "compile", record_compile), _patch_attribute(
            command.compiler, "link", link
        ), suppress(BlockedEffect), guard.set_blocking(True):
            for extension in command.extensions:
                if not extension.optional and not isinstance(extension, Library):
                    command.build_extension(extension)
        self._compile_missing(planned)
        direct = (self._substitute_compiled_objects(*link) for link in links)
        self.linked = self.objects.link(list(filter(None, direct)), self.settings["packages"])

    def compile(self, *arguments: Any, **options: Any) -> Any:
        objects = _intercept_subprocesses(self.real_compile, self._intercept_command)(*arguments, **options)
        self._flush_pending_commands()
        return objects

    def link(self, *arguments: Any, **options: Any) -> Any:
        def copy_if_ready(directory: str, argv: list[str]) -> bool:
            if not is_library_link(argv):
                return False
            command, output = split_output(directory, argv)
            direct = self._substitute_compiled_objects(command, self.sources)
            recorder.record_arguments(directory, argv)
            ready = direct and self.linked.get(direct)
            if ready:
                shutil.copy(ready, output)
            return bool(ready)

        return _intercept_subprocesses(self.real_link, copy_if_ready)(*arguments, **options)

    def _substitute_compiled_objects(self, link: Command, sources: Mapping[str, Command]) -> Command | None:
        """The same link command with the cached objects, or None if it reads any other project file."""
        made = {argument: sources.get(os.path.join(link.directory, argument)) for argument in link.argv}
        objects = {argument: str(self.ready[command]) for argument, command in made.items() if command}
        if not all(argument in objects or is_confined_to_prefix(sys.prefix, argument) for argument in link.argv):
            return None
        return link._replace(argv=tuple(objects.get(argument, argument) for argument in link.argv))

    def _enqueue_command(self, directory: str, argv: list[str]) -> None:
        command, output = split_output(directory, argv)
        recorder.record_arguments(directory, argv)
        self.pending.append((command, output))
        self.sources[output] = command

    def _intercept_command(self, directory: str, argv: list[str]) -> bool:
        if is_single_file_compile(argv):
            self._enqueue_command(directory, argv)
            return True
        if argv[:2] == ["ninja", "-v"]:  # torch's ninja backend
            for edge in json.loads(subprocess.check_output(["ninja", "-t", "compdb"], cwd=directory)):
                line = shlex.split(edge["command"])
                if is_single_file_compile(line):
                    self._enqueue_command(directory, resolve_include_flags(line, directory, os.getcwd()))
                elif line:
                    self.device_links.append(Command(directory, tuple(line)))
            return True
        self._flush_pending_commands()  # an unknown program may read what has been compiled so far
        return False

    def _flush_pending_commands(self) -> None:
        batches, links, self.pending, self.device_links = self.pending, self.device_links, [], []
        self._compile_missing([command for command, _ in batches])
        for command, output in batches:
            os.makedirs(os.path.dirname(output), exist_ok=True)
            shutil.copyfile(self.ready[command], output)
        for link in restrict_architectures(links, self.settings["usable_codes"]):
            subprocess.run(link.argv, cwd=link.directory, check=True)

    def _compile_missing(self, commands: Sequence[Command]) -> None:
        from distutils.errors import CompileError

        missing = [command for command in commands if command not in self.ready]
        fitted = [
            self._adapt_command(command) for command in restrict_architectures(missing, self.settings["usable_codes"])
        ]
        self._record_compile_commands(fitted)
        try:
            objects = self.objects.compile(fitted)
        except subprocess.CalledProcessError:
            raise CompileError("a file did not compile") from None
        self.ready.update((command, objects[fit]) for command, fit in zip(missing, fitted))

    def _record_compile_commands(self, commands: Sequence[Command]) -> None:
        self.database += [
            {"directory": command.directory, "file": command.source, "arguments": command.argv} for command in commands
        ]
        Path(self.settings["reads"], "compile_commands.json").write_text(json.dumps(self.database))

    def _adapt_command(self, command: Command) -> Command:
        if self.settings["source_redirect"]:
            old_root, new_root = self.settings["source_redirect"]
            command = redirect_sources(command, old_root, new_root, (sys.prefix, self.settings["objects"]))
        flags = self.settings["nvcc_flags" if command.is_nvcc else "cxx_flags"]
        return raise_cxx_standard(add_flags(command, flags), self.settings["cxx_standard"])


def _intercept_subprocesses(
    method: Callable[..., Any], intercept: Callable[[str, list[str]], bool]
) -> Callable[..., Any]:
    """Wrap `method` so that each subprocess is passed to `intercept`, and is skipped if that returns true."""

    def call_intercepted(*arguments: Any, **options: Any) -> Any:
        real = subprocess.Popen

        class InterceptingPopen(real):  # type: ignore[misc, valid-type]
            def __init__(self, args: Any, *popen_arguments: Any, **named: Any) -> None:
                argv = [] if isinstance(args, (str, bytes)) else list(map(os.fsdecode, args))
                with _patch_attribute(subprocess, "Popen", real):
                    intercepted = intercept(os.path.abspath(named.get("cwd") or "."), argv)
                super().__init__(["true"] if intercepted else args, *popen_arguments, **named)

        with _patch_attribute(subprocess, "Popen", InterceptingPopen):
            return method(*arguments, **options)

    return call_intercepted


@contextmanager
def _patch_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
