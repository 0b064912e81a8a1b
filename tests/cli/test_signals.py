"""A signal or a timeout leaves no subprocess running."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from provision.utils import process
from provision.utils.cache_paths import get_cache_root
from provision.utils.files import acquire_file_lock
from provision.utils.threads import open_thread_pool
from tests.conftest import run_provision
from tests.support.environments import wait_until
from tests.support.projects import make_cuda_project, make_pure_project, write_files

# Like ninja, it starts a compiler in another process group, on another pipe. Both ignore SIGINT and SIGTERM.
BUILD_TOOL = """\
import os, signal, subprocess, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
compiler = subprocess.Popen(["sleep", "120"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=os.setpgrp)
orphan_pid = subprocess.check_output("sleep 120 >&2 & echo $!", shell=True, text=True)
with open(sys.argv[1], "w") as file:
    file.write("%d %d %d %s" % (os.getppid(), os.getpid(), compiler.pid, orphan_pid))
compiler.wait()
"""


def make_tree_script(pid_path):
    return f"import subprocess; subprocess.call({[sys.executable, '-c', BUILD_TOOL, str(pid_path)]!r})"


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def read_pids(path):
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    return [int(pid) for pid in path.read_text().split()]


def assert_terminated(pids):
    wait_until(lambda: not any(map(is_running, pids)), timeout=5)


@contextmanager
def start_provision(*arguments, ignored_signal=None, **options):
    def reset_signals():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number == ignored_signal else signal.SIG_DFL)

    command = [sys.executable, "-m", "provision", *map(str, arguments)]
    with subprocess.Popen(command, preexec_fn=reset_signals, start_new_session=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.fixture
def build_arguments(project, tmp_path):
    project.create()
    checkout = write_files(tmp_path / "slow", make_pure_project("slow", hook=make_tree_script(tmp_path / "pids")))
    return ["build", checkout, "--prefix", project.prefix]


@pytest.mark.parametrize(
    ("send_signal", "number"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGHUP), (os.kill, signal.SIGINT), (os.killpg, signal.SIGINT)],
)
def test_a_signal_terminates_the_whole_build(build_arguments, tmp_path, send_signal, number):
    with start_provision(*build_arguments) as child:
        pids = read_pids(tmp_path / "pids")
        send_signal(child.pid, number)
        assert child.wait(30) == 128 + number
    assert_terminated(pids)


def test_nohup_keeps_sighup_ignored(build_arguments, tmp_path):
    with start_provision(*build_arguments, ignored_signal=signal.SIGHUP) as child:
        read_pids(tmp_path / "pids")
        child.send_signal(signal.SIGHUP)
        child.send_signal(signal.SIGTERM)
        assert child.wait(30) == 128 + signal.SIGTERM


def test_sigterm_ends_a_command_whose_worker_thread_is_blocked(project):
    project.write(pypi=["six"])
    arguments = ["create", "--no-verify", "--prefix", project.prefix]
    with (
        acquire_file_lock(get_cache_root() / "uv.lock", "", print),
        start_provision(*arguments, stderr=subprocess.PIPE) as child,
    ):
        assert any(b"waiting for another process" in line for line in child.stderr)
        child.terminate()
        assert child.wait(30) == 128 + signal.SIGTERM


def test_a_timeout_terminates_the_whole_tree(tmp_path):
    result = process.run_process([sys.executable, "-c", make_tree_script(tmp_path / "pids")], timeout=3)
    assert result.timed_out
    assert_terminated(read_pids(tmp_path / "pids"))


def test_a_timeout_is_a_failure_even_if_the_program_exits_with_status_0():
    assert not process.run_process(["sh", "-c", "trap 'exit 0' TERM; sleep 120 & wait"], timeout=0.5).ok


def test_an_error_terminates_the_trees_of_worker_threads(tmp_path):
    with pytest.raises(KeyError), open_thread_pool(1) as workers:
        workers.submit(process.run_process, [sys.executable, "-c", make_tree_script(tmp_path / "pids")])
        pids = read_pids(tmp_path / "pids")
        raise KeyError
    assert_terminated(pids)


@pytest.mark.real
def test_sigterm_terminates_ninja_and_nvcc(tmp_path, real_variables):
    prefix = tmp_path / "env"
    arguments = ["create", "cuda-12.8", "--gpu", "9.0", "--no-verify", "--prefix", prefix]
    assert run_provision(*arguments, env=real_variables).returncode == 0
    os.mkfifo(tmp_path / "blocking.h")  # the preprocessor blocks on it
    checkout = write_files(
        tmp_path / "tiny", make_cuda_project() | {"kernel.cu": f'#include "{tmp_path}/blocking.h"\n'}
    )
    descendants = {}

    def is_compiling():
        descendants.clear()
        for descendant in psutil.Process(child.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                descendants[descendant.pid] = descendant.name()
        return {"ninja", "nvcc", "cc1plus"} <= set(descendants.values())

    with start_provision("build", checkout, "--prefix", prefix, env=real_variables) as child:
        wait_until(is_compiling)
        child.terminate()
        assert child.wait(30) == 128 + signal.SIGTERM
    assert_terminated(descendants)
