"""The subprocess runner."""

import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path

import msgspec


class _Child:
    """A running subprocess, with what identifies its descendants."""

    def __init__(self, process: "subprocess.Popen[str]", *, is_session_leader: bool) -> None:
        self.process = process
        self.is_session_leader = is_session_leader
        self.pipe_inodes = [os.fstat(pipe.fileno()).st_ino for pipe in (process.stdout, process.stderr) if pipe]
        self.terminated = False


class SubprocessGroup:
    """The subprocesses of some threads. Once it is stopped, any that they still start are killed at once."""

    def __init__(self) -> None:
        self.running: set[_Child] = set()
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True
        _terminate_children(*self.running)


all_subprocesses = SubprocessGroup()
active_groups: ContextVar[tuple[SubprocessGroup, ...]] = ContextVar("families", default=(all_subprocesses,))
# Lock files that this process holds. Children inherit them, so one that outlives a `kill -9` of ours still excludes
# the next run.
inherited_lock_descriptors: set[int] = set()


class ProcessResult(msgspec.Struct, frozen=True, kw_only=True):
    """A process that has ended. `output` is its stdout and stderr together, unless `stdout` was kept apart."""

    command: tuple[str, ...]
    status: int
    output: str
    stdout: str = ""
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.status == 0


def run_process(
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
    on_line: Callable[[str], None] | None = None,
    separate_stdout: bool = False,
) -> ProcessResult:
    """Run `command` to its end. A failure, a timeout or a program that cannot start is a result, not an exception."""
    argv = tuple(map(str, command))
    try:
        process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            pass_fds=tuple(inherited_lock_descriptors) if os.name == "posix" else (),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if separate_stdout else subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # A session identifies orphaned descendants. Without a timeout the child keeps our terminal, for prompts.
            start_new_session=timeout is not None,
        )
    except OSError as error:
        return ProcessResult(command=argv, status=127, output=f"cannot run `{argv[0]}`: {error.strerror}")

    child = _Child(process, is_session_leader=timeout is not None)
    expired = threading.Event()

    def on_timeout() -> None:
        expired.set()
        _terminate_children(child)

    timer = threading.Timer(timeout or 0, on_timeout)
    with process:
        try:
            for family in active_groups.get():
                family.running.add(child)
            if any(family.stopped for family in active_groups.get()):
                _terminate_children(child)
            if timeout is not None:
                timer.start()
            stdout, output = process.communicate() if separate_stdout else ("", _read_output(process, on_line))
            process.wait()
        except BaseException:
            _terminate_children(child)
            raise
        finally:
            timer.cancel()
            if timer.is_alive():  # it may still be waiting for descendants to exit
                timer.join()
            for family in active_groups.get():
                family.running.discard(child)
    status = process.returncode or int(child.terminated)  # a program may answer SIGTERM with status 0
    return ProcessResult(command=argv, status=status, output=output, stdout=stdout, timed_out=expired.is_set())


def _read_output(process: "subprocess.Popen[str]", on_line: Callable[[str], None] | None) -> str:
    lines = []
    for line in process.stdout or ():
        lines.append(line)
        if on_line:
            on_line(line.rstrip("\n"))
    return "".join(lines)


def _terminate_children(*children: _Child) -> None:
    if not children:
        return
    from provision.utils.process_tree import terminate_trees

    for child in children:
        child.terminated = True
    terminate_trees(
        root_pids=[child.process.pid for child in children if child.process.returncode is None],
        pipe_inodes=[inode for child in children for inode in child.pipe_inodes],
        session_ids=[child.process.pid for child in children if child.is_session_leader],
    )
