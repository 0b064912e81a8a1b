"""Seeded kills, races, network faults, user edits, pip changes and changed external build inputs.

After each fault, `create` must produce exactly the reference environment, with no user data lost and no stale
extension. It runs real rattler and uv against a loopback mirror: `python -m tests.soak --rounds 150`.

The seed selects each fault, its parameters and its kill point. A kill point is an event count, never a delay; what
other threads and processes have completed by then still depends on the scheduler.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from uv import find_uv_bin

from tests.support import fake_stack, kill_point
from tests.support.archives import make_conda_package, make_wheel
from tests.support.environments import hash_environment_files
from tests.support.mirror import Mirror
from tests.support.projects import make_pure_project, read_module_value, write_files

TIMEOUT_SECONDS = 180
BULK_FILE_COUNT = 400
# Recipe name: the versions of CUDA and of the `bulk` packages.
STACKS = {"a": ("12.6", "1"), "b": ("12.8", "2"), "c": ("12.8", "1")}
SITE_PACKAGES = f"lib/python{fake_stack.PYTHON}/site-packages"
EXTENSION_MODULE = f"{SITE_PACKAGES}/mine/__init__.py"
EDITABLE_FILES = (
    "share/bulk/0.txt",
    "targets/x86_64-linux/include/cuda.h",
    f"{SITE_PACKAGES}/bulk/0.txt",
    f"{SITE_PACKAGES}/pip/__init__.py",
    EXTENSION_MODULE,
)
USER_FILES = ("bin/user-script", f"{SITE_PACKAGES}/user_module.py", f"{SITE_PACKAGES}/bulk/user-notes.txt")
# SIGKILL to the process alone leaves its children running.
KILL_METHODS = (
    (signal.SIGKILL, "process"),
    (signal.SIGKILL, "group"),
    (signal.SIGINT, "group"),
    (signal.SIGTERM, "process"),
)
EXTERNAL_INPUTS = ("file", "symlink_content", "symlink_target", "symlinked_directory", "header", "static_library")
# The extension's VALUE lists the CUDA release and the revision of each input, so a stale build is detected.
BUILD_HOOK = """
import re, subprocess
external = pathlib.Path({external_directory!r})
release = re.search(r"release ([\\d.]+)", subprocess.check_output(["nvcc", "--version"], text=True))[1]
paths = ["source", external / "file", "symlink_content", "symlink_target", "symlinked_directory/value"]
revisions = [pathlib.Path(path).read_text() for path in paths]
subprocess.check_call([os.environ["CC"], f"-I{{external}}", "main.c", external / "libvalue.a", "-o", "program"])
binary = pathlib.Path("program").read_text("latin-1")  # running it would make the build uncacheable
for name in ("header", "static_library"):
    revisions.append(re.search(name + r"=(\\d+);", binary)[1])
pathlib.Path("mine/__init__.py").write_text(f"VALUE = {{' '.join([release, *revisions])!r}}\\n")
"""
PROGRAM_SOURCE = """\
#include <stdio.h>
#include "value.h"
extern char library_revision[];
int main(void) { printf("%s %s", HEADER_REVISION, library_revision); }
"""
FAULT_WEIGHTS = {
    "kill_create": 4,
    "kill_download": 1,
    "kill_installer": 1,
    "kill_remove": 1,
    "kill_lock": 1,
    "kill_build": 1,
    "kill_pack": 1,
    "race_creates": 2,
    "fail_requests": 2,
    "edit_environment": 4,
    "change_pip_packages": 2,
    "change_external_input": 3,
}


class ObservableMirror(Mirror):
    """Calls `on_request` before it answers a request."""

    on_request = None

    def find(self, path):
        if callback := self.on_request:
            callback()
        return super().find(path)


class Extension:
    """A path extension that reads one input in its checkout and each of `EXTERNAL_INPUTS`."""

    def __init__(self, directory):
        self.checkout, self.external_directory = directory / "mine", directory / "external"
        self.revisions = dict.fromkeys(("source", *EXTERNAL_INPUTS), -1)
        hook = BUILD_HOOK.format(external_directory=str(self.external_directory))
        write_files(self.checkout, make_pure_project("mine", hook=hook) | {"main.c": PROGRAM_SOURCE})
        for name in ("symlink_content", "symlinked_directory"):
            (self.checkout / name).symlink_to(self.external_directory / name)
        for name in self.revisions:
            self.change_input(name)

    def change_input(self, name):
        self.revisions[name] += 1
        revision, directory = str(self.revisions[name]), self.external_directory
        match name:
            case "source":
                write_files(self.checkout, {name: revision})
            case "file" | "symlink_content":
                write_files(directory, {name: revision})
            case "symlink_target":
                write_files(directory, {f"target-{revision}": revision})
                (self.checkout / name).unlink(missing_ok=True)
                (self.checkout / name).symlink_to(directory / f"target-{revision}")
            case "symlinked_directory":
                write_files(directory, {f"{name}/value": revision})
            case "header":
                write_files(directory, {"value.h": f'#define HEADER_REVISION "{name}={revision};"\n'})
            case "static_library":
                write_files(directory, {"value.c": f'char library_revision[] = "{name}={revision};";\n'})
                subprocess.check_call(["gcc", "-c", "value.c"], cwd=directory)
                subprocess.check_call(["ar", "rcs", "libvalue.a", "value.o"], cwd=directory)

    def get_expected_value(self, stack):
        return " ".join([STACKS[stack][0], *map(str, self.revisions.values())])


class Soak:
    """Each method named in `FAULT_WEIGHTS` injects one fault, and returns false if its kill point was not reached."""

    def __init__(self, directory, mirror):
        self.directory, self.mirror = directory, mirror
        self.prefix, self.second_prefix = directory / "env", directory / "second"
        self.variables = mirror.get_variables(directory) | {"PROVISION_STALL_SECONDS": "1", "UV_HTTP_RETRIES": "1"}
        self.extension = Extension(directory)
        self.random, self.stack = random.Random(0), "a"
        self.kill_point_counts, self.reference_digests, self.locks = {}, {}, {}
        fake_stack.populate_mirror(mirror)
        for version in "12":
            # Even-numbered paths are in both versions; odd-numbered paths are in one.
            files = {f"bulk/{f'{version}/' * (index % 2)}{index}.txt": version for index in range(BULK_FILE_COUNT)}
            conda_files = {f"share/{path}": text for path, text in files.items()}
            mirror.add_conda("conda-forge", make_conda_package("bulk", version, conda_files))
            mirror.add_wheels("pypi", make_wheel("bulk", version, files))
        for stack, (cuda_version, bulk_version) in STACKS.items():
            (directory / f"{stack}.toml").write_text(
                f'[stack]\npython = "{fake_stack.PYTHON}"\ncuda = "{cuda_version}"\n[target]\ngpus = ["9.0"]\n'
                f'[dependencies]\nconda = ["bulk {bulk_version}"]\npypi = ["bulk=={bulk_version}"]\n'
                '[extensions]\nmine = { path = "mine" }\n'
            )
            self.run_provision(*self.get_create_arguments(stack, directory / f"reference-{stack}"))
            self.reference_digests[stack] = hash_files(directory / f"reference-{stack}")
            self.locks[stack] = (directory / f"{stack}.lock").read_bytes()
        self.run_provision(*self.get_create_arguments(self.stack))

    # Processes

    def start_provision(self, *arguments, launcher=("-m", "provision")):
        return subprocess.Popen(
            [sys.executable, *map(str, (*launcher, *arguments))],
            cwd=self.directory,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def run_provision(self, *arguments, expected_statuses=(0,)):
        return wait_for_exit(self.start_provision(*arguments), expected_statuses)

    def run_pip(self, *arguments):
        """Uses uv's pip interface, because the stand-in pip has no code."""
        command = [find_uv_bin(), "pip", *arguments, "--quiet", "--no-cache", "--python", self.prefix / "bin/python"]
        subprocess.run(command, env=self.variables, cwd=self.directory, check=True, timeout=TIMEOUT_SECONDS)

    def get_create_arguments(self, stack, prefix=None):
        return "create", f"{stack}.toml", "--no-verify", "--prefix", prefix or self.prefix

    def run_until_kill_point(self, scenario, *arguments):
        """The first run of each `scenario` only counts its kill points."""
        log_path, fraction = self.directory / "kill-points.log", self.random.random()
        signal_number, scope = self.random.choice(KILL_METHODS)
        kill_index = 1 + int(fraction * self.kill_point_counts[scenario]) if scenario in self.kill_point_counts else 0
        launcher = ("-P", kill_point.__file__, log_path, kill_index, int(signal_number), scope)
        was_killed = wait_for_kill(self.start_provision(*arguments, launcher=launcher), signal_number)
        self.kill_point_counts.setdefault(scenario, len(log_path.read_text().splitlines()))
        return was_killed

    def choose_stack(self):
        return self.random.choice(list(STACKS))

    def choose_other_stack(self):
        return self.random.choice([stack for stack in STACKS if stack != self.stack])

    def clear_cache(self):
        shutil.rmtree(self.directory / "cache", ignore_errors=True)

    def remove_environment(self):
        self.run_provision("remove", "--prefix", self.prefix)

    # Faults

    def kill_create(self):
        if self.random.random() < 0.4:
            self.clear_cache()
        if is_new := self.random.random() < 0.3:
            self.remove_environment()
        scenario = "install" if is_new else "update"
        return self.run_until_kill_point(scenario, *self.get_create_arguments(self.choose_other_stack()))

    def kill_download(self):
        self.clear_cache()
        self.remove_environment()
        stack, (signal_number, scope) = self.choose_stack(), self.random.choice(KILL_METHODS)
        # Each locked package takes at least one request.
        kill_index, request_indexes = self.random.randrange(self.locks[stack].count(b"\nfile = ")), itertools.count()
        process = self.start_provision(*self.get_create_arguments(stack))

        def count_request():
            if next(request_indexes) == kill_index:
                send_signal(process, signal_number, scope)

        self.mirror.on_request = count_request
        was_killed = wait_for_kill(process, signal_number)
        self.mirror.on_request = None
        return was_killed

    def kill_installer(self):
        """Counts installed files, since the audit hook does not see what rattler and uv write."""
        self.remove_environment()
        directory = self.prefix / self.random.choice(["share", SITE_PACKAGES]) / "bulk"
        file_count = self.random.randint(1, BULK_FILE_COUNT // 2)
        signal_number, scope = self.random.choice(KILL_METHODS)
        process = self.start_provision(*self.get_create_arguments(self.choose_stack()))
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                if len(os.listdir(directory)) >= file_count:
                    send_signal(process, signal_number, scope)
                    break
            time.sleep(0.001)
        return wait_for_kill(process, signal_number)

    def kill_remove(self):
        return self.run_until_kill_point("remove", "remove", "--prefix", self.prefix)

    def kill_lock(self):
        return self.run_until_kill_point("lock", "lock", f"{self.choose_stack()}.toml", "--upgrade")

    def kill_build(self):
        self.extension.change_input("source")
        return self.run_until_kill_point("build", "build", "mine", "--prefix", self.prefix)

    def kill_pack(self):
        pack_path = self.directory / "stack.pack"
        was_killed = self.run_until_kill_point("pack", "pack", f"{self.stack}.toml", "--output", pack_path)
        if pack_path.exists():
            with zipfile.ZipFile(pack_path) as archive:
                assert archive.testzip() is None, f"{pack_path} is corrupt"
        return was_killed

    def race_creates(self):
        self.extension.change_input("source")
        if self.random.random() < 0.5:
            self.clear_cache()
        targets = [(self.choose_stack(), prefix) for prefix in (self.prefix, self.prefix, self.second_prefix)]
        for process in [self.start_provision(*self.get_create_arguments(*target)) for target in targets]:
            wait_for_exit(process)
        self.assert_matches_reference(*targets[-1])
        return True

    def fail_requests(self):
        self.clear_cache()
        self.remove_environment()
        pattern = self.random.choice([r"bulk.*\.conda$", r"bulk.*\.whl$", r"\.conda$", r"\.whl$"])
        fault = self.random.choice(["stall", "stall-body", "truncate", "html", "wrong-bytes", 429, 500])
        self.mirror.fail(pattern, fault, times=self.random.choice([1, 2, 6]))
        self.run_provision(*self.get_create_arguments(self.choose_stack()), expected_statuses=(0, 3))
        self.mirror.clear_faults()
        return True

    def edit_environment(self):
        """Edit installed files and add user files, then update, repair or kill an update."""
        marker = f"\n# user data {self.random.getrandbits(64):016x}"
        edited_names = self.random.sample(EDITABLE_FILES, self.random.randint(1, 3))
        originals = {name: (self.prefix / name).read_text() for name in edited_names}
        edits = {name: f"{text}{marker} {name}\n" for name, text in originals.items()}
        user_files = {name: f"{marker} {name}\n" for name in USER_FILES}
        write_files(self.prefix, edits | user_files)

        shutil.rmtree(self.second_prefix, ignore_errors=True)
        self.run_provision(*self.get_create_arguments(self.stack, self.second_prefix))
        self.assert_matches_reference(self.stack, self.second_prefix)
        for stack, expected_digests in self.reference_digests.items():
            assert hash_files(self.directory / f"reference-{stack}") == expected_digests, f"an edit reached {stack}"

        operation = self.random.choice(["update", "repair", "killed update"])
        if operation == "repair":
            (self.prefix / "share/bulk/2.txt").unlink()
            self.run_provision("verify", "--prefix", self.prefix, expected_statuses=(1,))
        else:
            self.stack = self.choose_other_stack()
        if operation == "killed update":
            self.run_until_kill_point("update with edits", *self.get_create_arguments(self.stack))
        self.run_provision(*self.get_create_arguments(self.stack))

        for name, text in user_files.items():
            assert (self.prefix / name).is_file(), f"{operation} deleted the user file {name}"
            assert (self.prefix / name).read_text() == text, f"{operation} changed the user file {name}"
            (self.prefix / name).unlink()
        backup_directory = self.prefix.with_suffix(".backup")
        for name, text in edits.items():
            paths = [self.prefix / name, *backup_directory.glob(f"*/{name}")]
            assert any(has_content(path, text) for path in paths), f"{operation} lost the edit to {name}"
            if has_content(self.prefix / name, text):
                (self.prefix / name).write_text(originals[name])
        shutil.rmtree(backup_directory, ignore_errors=True)
        return True

    def change_pip_packages(self):
        """`create --locked` must restore the locked packages and keep a package that only pip installed."""
        other_version = "1" if STACKS[self.stack][1] == "2" else "2"
        changes = [("uninstall", "bulk"), ("uninstall", "mine"), ("install", f"bulk=={other_version}")]
        self.run_pip("install", "six")
        self.run_pip(*self.random.choice(changes))
        self.run_provision(*self.get_create_arguments(self.stack), "--locked")
        assert (self.prefix / SITE_PACKAGES / "six/__init__.py").exists(), "`create` deleted a pip-installed package"
        self.run_pip("uninstall", "six")
        self.assert_matches_reference(self.stack, self.prefix)
        return True

    def change_external_input(self):
        output = self.start_provision(*self.get_create_arguments(self.stack), "--json").communicate()[0]
        assert '"changed": false' in output, f"the extension is not cached, so it cannot become stale:\n{output}"
        self.extension.change_input(self.random.choice(EXTERNAL_INPUTS))
        self.run_provision(
            *self.random.choice([self.get_create_arguments(self.stack), ("build", "mine", "--prefix", self.prefix)])
        )
        self.assert_matches_reference(self.stack, self.prefix)
        return True

    # Invariants

    def assert_recovers(self):
        if self.run_provision("run", "--prefix", self.prefix, "--", "true", expected_statuses=(0, 1, 2)) == 0:
            references = [exclude_extension(digests) for digests in self.reference_digests.values()]
            assert exclude_extension(hash_files(self.prefix)) in references, "`run` accepted an incomplete environment"
        for stack, expected_lock in self.locks.items():
            assert (self.directory / f"{stack}.lock").read_bytes() == expected_lock, f"{stack}.lock changed"
        self.stack = self.choose_stack()
        self.run_provision(*self.get_create_arguments(self.stack))
        self.assert_matches_reference(self.stack, self.prefix)

    def assert_matches_reference(self, stack, prefix):
        differences = hash_files(prefix).items() ^ self.reference_digests[stack].items()
        assert not differences, f"{prefix} differs from reference-{stack}: {sorted(differences)[:10]}"
        value, expected_value = read_module_value(prefix, "mine"), self.extension.get_expected_value(stack)
        assert value == expected_value, f"stale extension: {value!r}, expected {expected_value!r}"
        assert "user data" not in (prefix / EXTENSION_MODULE).read_text(), f"an edit reached {prefix}"


def hash_files(prefix):
    return {path: digest for path, digest in hash_environment_files(prefix).items() if path != EXTENSION_MODULE}


def exclude_extension(digests):
    return {path: digest for path, digest in digests.items() if "mine" not in path}


def has_content(path, text):
    return path.is_file() and path.read_text() == text


def send_signal(process, signal_number, scope):
    with suppress(ProcessLookupError):
        (os.killpg if scope == "group" else os.kill)(process.pid, signal_number)


def wait_for_exit(process, expected_statuses=(0,)):
    output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode in expected_statuses, f"{process.args} exited with {process.returncode}:\n{output}"
    assert "Traceback" not in output, f"{process.args} printed a traceback:\n{output}"
    return process.returncode


def wait_for_kill(process, signal_number):
    """Return whether the signal ended `process`. Does not wait for orphaned children, which keep its stdout open."""
    with process.stdout:
        status = process.wait(timeout=TIMEOUT_SECONDS)
        if status not in (0, -signal_number, 128 + signal_number):
            raise AssertionError(f"{process.args} exited with {status}:\n{process.stdout.read()}")
    return status != 0


def iterate_faults(seed, fault_weights):
    """Yield shuffled cycles of all faults, so that a short run also covers each kind."""
    generator, names = random.Random(seed), list(Counter(fault_weights).elements())
    while True:
        yield from generator.sample(names, len(names))


def run_soak(directory, round_count, seed, fault_weights=FAULT_WEIGHTS, log=None):
    """Return the number of rounds of each fault. An attempt that does not reach its kill point is repeated."""
    fault_counts = Counter()
    with ObservableMirror() as mirror:
        soak = Soak(directory.resolve(), mirror)
        for round_index, fault in enumerate(itertools.islice(iterate_faults(seed, fault_weights), round_count)):
            start_time = time.monotonic()
            try:
                for attempt_index in range(20):
                    soak.random = random.Random(f"{seed} {round_index} {attempt_index}")
                    was_injected = getattr(soak, fault)()
                    soak.assert_recovers()
                    if was_injected:
                        break
                assert was_injected, "no attempt reached its kill point"
            except Exception as error:
                error.add_note(f"seed {seed}, round {round_index}, fault {fault}, directory {directory}")
                raise
            fault_counts[fault] += 1
            if log:
                duration = time.monotonic() - start_time
                print(f"{round_index}: {fault}, {attempt_index + 1} attempts, {duration:.1f} s", file=log, flush=True)
    return fault_counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fault", action="append", choices=FAULT_WEIGHTS, help="inject only this fault; repeatable")
    options = parser.parse_args()
    selected_weights = dict.fromkeys(options.fault, 1) if options.fault else FAULT_WEIGHTS
    temp_directory = Path(tempfile.mkdtemp(prefix="provision-soak-"))  # not deleted after a failure
    counts = run_soak(temp_directory, options.rounds, options.seed, selected_weights, sys.stderr)
    shutil.rmtree(temp_directory)
    sys.stdout.write(f"passed {counts.total()} rounds: {dict(counts)}\n")
