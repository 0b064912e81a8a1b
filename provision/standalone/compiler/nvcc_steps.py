"""Runs the steps that `nvcc --dryrun` prints, the host and device front ends at once.

The front ends share only the module id, which one writes and the others read. Here each computes it. If the results
differ, a reader starts again as nvcc would run it.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Callable

from .options import TARGET_OPTIONS, get_depfile, get_output, is_nvcc, parse_option

Runner = Callable[["Sequence[str]"], "subprocess.CompletedProcess[bytes]"]
_MODULE_ID = re.compile(r'--module_id_file_name "([^"]+)"')
_GENERATE_MODULE_ID = "--gen_module_id_file"
_PREPROCESS = re.compile(r".* -E -x c\+\+ .*")
_FRONT_STEP = re.compile(rf'{_PREPROCESS.pattern}|(cudafe\+\+|cicc|"\$CICC_PATH/cicc"|ptxas) .*')
_BACK_STEP = re.compile(r"fatbinary .*|.* -c -x c\+\+ .*")
_THREAD_OPTION = re.compile(r"\0(--threads|-t)[=\0]?\d+(?=\0|$)")
_POLL_SECONDS = 0.02
_HOST_STEP = re.compile(r"(?=.* -c -x c\+\+ )[^$`;&|<>*?~]*")  # without shell syntax, other than quotes
_INTERNAL_STEP = re.compile(r"rm \S+|-- Filter Dependencies -- > .*")


def count_workers(source_text: bytes) -> int:
    """One, and one for each idle core.

    On busy cores a second shortens the last file, and costs nothing if the module ids agree. They are random in a file
    without an external definition, which a file that launches a kernel seldom is.
    """
    job_limit = os.environ.get("MAX_JOBS", "")
    core_count = min(len(os.sched_getaffinity(0)), int(job_limit) if job_limit.isdigit() else 1 << 16)
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return max(2 if b"<<<" in source_text and core_count > 1 else 1, core_count - runnable + 1)


def run_overlapped(
    argv: Sequence[str], source: str, run_host_compiler: Runner
) -> subprocess.CompletedProcess[bytes] | None:
    """None means that nothing was compiled: it is not nvcc, or a step is unknown."""
    if not is_nvcc(argv) or not get_output(argv) or "-MP" in argv:
        return None
    return run_steps(argv, count_workers(Path(source).read_bytes()), run_host_compiler)


def run_steps(
    argv: Sequence[str], worker_count: int, run_host_compiler: Runner
) -> subprocess.CompletedProcess[bytes] | None:
    with tempfile.TemporaryDirectory() as directory:
        variables = {**os.environ, "TMPDIR": directory}
        # A dry run fails with several threads. `worker_count` takes their place.
        for name in {"NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"} & set(variables):
            variables[name] = " ".join(_remove_thread_options(variables[name].split(" ")))
        dry_run = subprocess.run([*_remove_thread_options(argv), "--dryrun"], env=variables, capture_output=True)
        front: list[str] = []
        back: list[str] = []
        warnings = b""
        for raw_line in dry_run.stderr.splitlines():
            line = os.fsdecode(raw_line[3:])
            if not raw_line.startswith(b"#$ "):
                warnings += raw_line + b"\n"
            elif re.match(r"\w+=", line):
                variables.update([line.split("=", 1)])  # type: ignore[list-item]
            elif _FRONT_STEP.fullmatch(line) and not back:
                front.append(line)
            elif _BACK_STEP.fullmatch(line):
                back.append(line)
            elif not _INTERNAL_STEP.fullmatch(line):
                return None
        if dry_run.returncode or not back or sum(_GENERATE_MODULE_ID in step for step in front) != 1:
            return None
        try:
            outputs = _run_front_steps(front, argv, Path(directory), variables, worker_count)
            for step in back:
                if _HOST_STEP.fullmatch(step):
                    program, *arguments = shlex.split(step)
                    result = run_host_compiler([shutil.which(program, path=variables["PATH"]) or program, *arguments])
                    result.check_returncode()
                    outputs.append(result.stdout)
                else:
                    outputs.append(_run_step(step, variables))
        except subprocess.CalledProcessError as error:
            return subprocess.CompletedProcess(argv, error.returncode, error.output)
    return subprocess.CompletedProcess(argv, 0, b"".join([warnings, *outputs]))


def _remove_thread_options(argv: Sequence[str]) -> list[str]:
    """A `-t` without a number belongs to another tool, as in `-Xlinker -t`."""
    return _THREAD_OPTION.sub("", "".join(f"\0{argument}" for argument in argv)).split("\0")[1:]


def _run_front_steps(
    steps: Sequence[str], argv: Sequence[str], directory: Path, variables: Mapping[str, str], worker_count: int
) -> list[bytes]:
    slots = threading.Semaphore(worker_count)
    depfile_option = "-MMD" if {"-MMD", "--generate-nonsystem-dependencies-with-compile"} & set(argv) else "-MD"

    def run_after(step: str, index: int, inputs: Sequence[Future[bytes]]) -> bytes:
        for future in inputs:
            future.result()
        if _PREPROCESS.fullmatch(step):
            step += f" {depfile_option} -MT target -MF {shlex.quote(f'{directory}/{index}.d')}"
        elif _MODULE_ID.search(step) and _GENERATE_MODULE_ID not in step:
            generator = next(future for future, other in zip(futures, steps) if _GENERATE_MODULE_ID in other)
            if worker_count > 1 and not generator.done():
                output = _run_speculatively(step, directory / f"{index}.module_id", generator, slots, variables)
                if output is not None:
                    return output
            generator.result()
        with slots:
            return _run_step(step, variables)

    futures: list[Future[bytes]] = []
    writers: dict[str, Future[bytes]] = {}
    with ThreadPoolExecutor(len(steps)) as pool:
        for index, step in enumerate(steps):
            paths = re.findall(rf'"({re.escape(str(directory))}/[^"]+)"', _MODULE_ID.sub("", step))
            futures.append(pool.submit(run_after, step, index, [writers[path] for path in paths if path in writers]))
            writers.update(dict.fromkeys(paths, futures[-1]))
    outputs = [future.result() for future in futures]
    if get_depfile(argv):
        target = (parse_option(argv, *TARGET_OPTIONS) or [get_output(argv)])[0]
        headers = (path.read_bytes().partition(b":")[2].rstrip() for path in sorted(directory.glob("*.d")))
        Path(get_depfile(argv)).write_bytes(os.fsencode(target.replace(" ", "\\ ")) + b":" + b" ".join(headers) + b"\n")
    return outputs


def _run_speculatively(
    step: str, own_id: Path, generator: Future[bytes], slots: threading.Semaphore, variables: Mapping[str, str]
) -> bytes | None:
    """Run `step` with a module id of its own, in `own_id`. None if that is not the one that `generator` wrote."""
    shared_id = Path(_MODULE_ID.findall(step)[0])

    def is_wrong() -> bool:
        if not generator.done():
            return False
        return bool(generator.exception()) or (
            own_id.exists() and own_id.read_bytes() not in (b"", shared_id.read_bytes())
        )

    command = _MODULE_ID.sub(lambda _: f'{_GENERATE_MODULE_ID} --module_id_file_name "{own_id}"', step)
    with tempfile.TemporaryFile() as output:
        with slots:
            process = subprocess.Popen(
                f"exec {command}", shell=True, env=variables, stdout=output, stderr=output, close_fds=False
            )
            while process.poll() is None:
                if is_wrong():  # known after the front end, so that the optimizer never runs twice
                    process.kill()
                time.sleep(_POLL_SECONDS)
        generator.result()
        if not own_id.exists() or own_id.read_bytes() != shared_id.read_bytes():
            return None
        output.seek(0)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, step, output.read())
        return output.read()


def _run_step(step: str, variables: Mapping[str, str]) -> bytes:
    return subprocess.check_output(step, shell=True, env=variables, stderr=subprocess.STDOUT, close_fds=False)
