"""A small CUDA extension, built with the real toolkit."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from provision.api import build
from provision.build import cache
from provision.build.request import BuildRequest
from provision.build.source_tree import read_tree
from provision.build.target import make_build_target
from provision.build.wheels import ensure_wheel
from provision.compat.projects import ProjectRules
from provision.environment.model import open_environment
from provision.lock.packages import Wheel
from provision.utils.elf import find_binaries
from provision.utils.errors import RefusedError
from tests.conftest import run_provision
from tests.support.projects import (
    EventRecorder,
    make_cuda_project,
    make_kernel_source,
    read_files,
    read_module_value,
    write_files,
)

pytestmark = pytest.mark.real


def make_prefix(path, variables):
    created = run_provision("create", "cuda-12.8", "--gpu", "9.0", "--no-verify", "--prefix", path, env=variables)
    assert created.returncode == 0, created.stderr
    return path


@pytest.fixture(scope="module")
def prefix(tmp_path_factory, real_variables):
    return make_prefix(tmp_path_factory.mktemp("extensions") / "env", real_variables)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))
    return write_files(tmp_path / "my checkout \u00e9", make_cuda_project())


def list_compiled_files(events):
    """How many files the builds since the last call had to compile."""
    count = max((event.total or 0 for event in events if getattr(event, "title", "").startswith("Building")), default=0)
    events.clear()
    return count


def test_each_part_of_the_key_rebuilds_and_nothing_else_does(prefix, checkout):
    environment, tree = open_environment(prefix), read_tree(checkout)
    locked, target = environment.locked, make_build_target(environment)
    request = BuildRequest(
        name="tiny", source=tree.compute_digest(), tree=lambda temp_directory: tree, known=ProjectRules()
    )

    def is_cached(request=request, target=target):
        with ensure_wheel(request, target, EventRecorder()) as (built, _):
            return built.cached

    def create_with_other_extension(name):
        assert name in [package.name for package in locked.conda]
        conda = tuple(
            replace(package, sha256="0" * 64) if package.name == name else package for package in locked.conda
        )
        return make_build_target(replace(environment, locked=replace(locked, conda=conda)))

    def create_with_wheel(name):
        added = Wheel(name=name, version="1", index="pypi", file=f"{name}-1-py3-none-any.whl", sha256="0" * 64)
        return make_build_target(replace(environment, locked=replace(locked, wheels=(*locked.wheels, added))))

    assert [is_cached(), is_cached()] == [False, True]
    assert is_cached(target=create_with_other_extension("openssl"))
    assert is_cached(target=create_with_wheel("six"))
    targets = {
        "platform": replace(target, toolchain=target.toolchain | {"platform": "linux-aarch64"}),
        "sysroot": create_with_other_extension("sysroot_linux-64"),
        "torch": create_with_wheel("torch"),
        "cuda": create_with_other_extension("cuda-nvcc-tools"),
        "compiler": create_with_other_extension("gxx_impl_linux-64"),
        "python": create_with_other_extension("python"),
        "architectures": make_build_target(replace(environment, gpus=("8.6",))),
    }
    requests = {
        "source": replace(request, source="another"),
        "build requirements": replace(request, build_requires={"cython": "3"}),
        "builds on": replace(request, builds_on={"other": "key"}),
        "variables": replace(request, variables={"EXTRA": "1"}),
        "flags": replace(request, known=ProjectRules(nvcc_flags=("-lineinfo",))),
    }
    assert {*targets, *requests, "format"} == cache.list_cached_wheels()[0].parts.keys()
    assert not [part for part, other in targets.items() if is_cached(target=other)]
    assert not [part for part, other in requests.items() if is_cached(request=other)]
    assert is_cached()


def test_a_cached_wheel_imports_after_its_environment_is_gone(prefix, checkout, tmp_path, real_variables):
    first, before = make_prefix(tmp_path / "first", real_variables), read_files(checkout)
    (check,) = build(checkout, first).checks
    assert check.detail == "device code for sm_90; imports; its libraries resolve inside the environment"
    shutil.rmtree(first)
    assert build(checkout, prefix).cached
    assert read_module_value(prefix, "tiny") == "1"
    (binary,) = find_binaries(prefix.glob("lib/python3.12/site-packages/tiny/*.so"))
    assert "libcudart.so.12" in binary.needed
    assert all(entry.startswith("$ORIGIN/") for entry in binary.run_path)
    (checkout / "build/compile_commands.json").unlink()
    assert read_files(checkout) == before


@pytest.mark.parametrize("cache_name", ["cache", "my cache $HOME"])
def test_only_what_changed_is_compiled(prefix, checkout, tmp_path, monkeypatch, cache_name):
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / cache_name))
    events, outside = EventRecorder(), write_files(tmp_path / "outside", {"offset.h": "#define OFFSET 10\n"})

    def rebuild(files, directory=checkout):
        write_files(directory, files)
        for name in files:  # as unpacking an archive leaves it
            os.utime(directory / name, (0, 0))
        build(checkout, prefix, env={"DIRECTORIES": str(outside)}, listener=events)
        return list_compiled_files(events), read_module_value(prefix, "tiny")

    assert rebuild({}) == (2, "1")
    assert rebuild({"kernel.cu": '#include "offset.h"\n' + make_kernel_source("OFFSET + 2")}) == (1, "12")
    assert rebuild({"factor.h": "#define FACTOR 2\n"}) == (1, "24")
    assert rebuild({"tiny/__init__.py": "from ._core import VALUE\nVALUE += 1"}) == (0, "25")
    assert rebuild({"offset.h": "#define OFFSET 20\n"}, outside)[1] == "45"


def test_an_editable_install_lives_in_its_checkout(prefix, checkout):
    events = EventRecorder()
    build(checkout, prefix, editable=True)
    assert build(checkout, prefix, editable=True).cached
    write_files(checkout, {"tiny/__init__.py": "from ._core import VALUE\nVALUE += 1"})
    assert read_module_value(prefix, "tiny") == "2"
    write_files(checkout, {"kernel.cu": make_kernel_source(5)})
    build(checkout, prefix, editable=True, listener=events)
    assert (list_compiled_files(events), read_module_value(prefix, "tiny")) == (1, "6")
    next(checkout.glob("tiny/*.so")).write_bytes(b"what another environment built")
    build(checkout, prefix, editable=True)
    assert read_module_value(prefix, "tiny") == "6"


def test_commands_that_a_project_hands_to_ninja_are_taken_over_too(prefix, checkout):
    """As torch's `BuildExtension` does, with a file that is written anew for each build."""
    through_ninja = """\
directory, line = os.path.abspath(self.build_temp), ["nvcc", "-Xcompiler=-fPIC", *gpus, *options, "-c $in -o $out"]
            edge = f"build {os.path.abspath(output)}: cuda {os.path.abspath(source)}"
            with open(f"{directory}/build.ninja", "w") as file:
                file.write(f"rule cuda\\n  command = {' '.join(line)}\\n{edge}\\n")
            __import__("subprocess").run(["ninja", "-v"], cwd=directory, check=True)
            # """
    write_files(checkout, {"setup.py": make_cuda_project()["setup.py"].replace("compiler.spawn", through_ninja)})
    events = EventRecorder()
    assert "for sm_90;" in build(checkout, prefix).checks[0].detail
    build(write_files(checkout, {"kernel.cu": make_kernel_source(3)}), prefix, listener=events)
    assert (list_compiled_files(events), read_module_value(prefix, "tiny")) == (1, "3")


def test_a_silent_cpu_build_is_a_failure(prefix, checkout):
    write_files(checkout, {"module.cpp": make_cuda_project()["module.cpp"] + "int value() { return 1; }\n"})
    with pytest.raises(RefusedError, match="without machine code") as failure:
        build(checkout, prefix, env={"NO_CUDA": "1"})
    assert "`NO_CUDA`" in failure.value.hint
    assert not cache.list_cached_wheels()


def test_a_library_from_outside_the_environment_is_a_failure(prefix, checkout, tmp_path):
    compiler = [
        open_environment(prefix).get_gcc_tool("gcc"),
        "-shared",
        "-xc",
        os.devnull,
        "-o",
        tmp_path / "libstray.so",
    ]
    subprocess.run(compiler, check=True)
    with pytest.raises(RefusedError, match=r"libstray\.so"):
        build(checkout, prefix, env={"DIRECTORIES": str(tmp_path), "LIBRARIES": "stray"})


def test_a_compile_error_is_shown_in_a_few_lines_with_the_users_path(prefix, checkout):
    write_files(checkout, {"kernel.cu": make_kernel_source("undeclared")})
    with pytest.raises(RefusedError) as failure:
        build(checkout, prefix)
    lines = failure.value.message.splitlines()
    assert 'kernel.cu(4): error: identifier "undeclared" is undefined' in lines[1]
    assert len(lines) <= 5
    assert Path(lines[-1].removeprefix("  full log: ")).is_file()


def make_gcc_wrapper(directory, script):
    """Variables that make gcc start each of its parts through `script`."""
    write_files(directory, {"wrapper": f'{script}\nexec "$@"\n'})
    return {"HOST_FLAGS": f"-wrapper /bin/sh,{directory / 'wrapper'}"}


def test_a_compiler_that_is_killed_is_run_again_with_fewer_jobs(prefix, checkout, tmp_path, monkeypatch):
    monkeypatch.setattr("provision.build.backend.get_job_count", lambda memory: 2)
    events = EventRecorder()
    build(checkout, prefix, env=make_gcc_wrapper(tmp_path, '[ "$MAX_JOBS" = 1 ] || kill -9 $$'), listener=events)
    assert "going on with 1 at a time" in events.join_notices()
    assert read_module_value(prefix, "tiny") == "1"


def test_a_compiler_that_outlives_kill_9_cannot_spoil_the_next_build(prefix, checkout, tmp_path):
    started = tmp_path / "started"
    late = f'case "$1" in *as) [ -e {started} ] || {{ touch {started}; sleep 3; }};; esac'
    ((name, flags),) = make_gcc_wrapper(tmp_path, late).items()
    command = [sys.executable, "-m", "provision", "build", checkout, "--prefix", prefix, "--env", f"{name}={flags}"]
    with subprocess.Popen(command, start_new_session=True) as killed:
        while not started.exists():
            assert killed.poll() is None
            time.sleep(0.02)
        os.killpg(killed.pid, 9)
    write_files(checkout, {"module.cpp": make_cuda_project()["module.cpp"].replace("+ EXTRA", "+ 40")})
    events = EventRecorder()
    build(checkout, prefix, env={name: flags}, listener=events)
    assert "waiting for another process" in events.join_notices()
    assert read_module_value(prefix, "tiny") == "41"


def test_shared_headers_and_sources_are_compiled_once_with_the_same_result(prefix, checkout, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "2")
    heavy = "#include <bits/stdc++.h>\n"
    sources = {f"m{n}.cpp": f'{heavy}extern "C" int get() {{ return shared() + std::stoi("{n}"); }}' for n in range(8)}
    sources = {name: text.replace("extern", "int shared();\nextern") for name, text in sources.items()}
    setup = """\
from setuptools import Extension, setup
modules = [Extension(f"many.m{n}", [f"m{n}.cpp", "shared.cpp"], define_macros=[("NAME", n)]) for n in range(8)]
setup(name="many", version="1", packages=["many"], ext_modules=modules)
"""
    load = "import ctypes, glob\nVALUE = [ctypes.CDLL(path).get() for path in sorted(glob.glob(__path__[0] + '/*.so'))]"
    directory = checkout.with_name("many")
    write_files(
        directory, sources | {"setup.py": setup, "shared.cpp": "int shared() { return 10; }", "many/__init__.py": load}
    )
    build(directory, prefix)
    assert read_module_value(prefix, "many") == str(list(range(10, 18)))
    lines = next(cache.get_log_path("many", "").parent.glob("many-*.log")).read_text().splitlines()
    steps = [line for line in lines if line.startswith("[compiled")]
    assert [sum(argument in line for line in steps) for argument in ("c++-header", "shared.cpp")] == [1, 1]
    assert sum(line.startswith("[linked") for line in lines) == 8
    (objects,) = cache.get_build_root().glob("many-*/objects")
    with_header = {path.name: path.read_bytes() for path in objects.glob("*.o")}
    shutil.rmtree(objects)
    monkeypatch.setattr("provision.build.backend.get_job_count", lambda memory: 4)  # too many to wait for a header
    write_files(directory, {"README": ""})
    build(directory, prefix)
    assert {path.name: path.read_bytes() for path in objects.glob("*.o")} == with_header


@pytest.mark.parametrize(("writes_file", "batch_size"), [(False, 3), (True, 1)])
def test_modules_of_an_overridden_build_extension_compile_together(prefix, checkout, writes_file, batch_size):
    setup = f"""\
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    count = 0

    def build_extension(self, extension):
        if {writes_file}:
            with open("calls.h", "a") as file:
                print("+ 10", file=file)
        self.count += 1
        extension.define_macros.append(("COUNT", self.count))
        super().build_extension(extension)

modules = [Extension(f"own.m{{n}}", [f"m{{n}}.c"]) for n in range(3)]
setup(name="own", version="1", packages=["own"], ext_modules=modules, cmdclass={{"build_ext": Build}})
"""
    sources = {f"m{n}.c": 'int get() { return COUNT\n#include "calls.h"\n; }' for n in range(3)}
    load = "import ctypes, glob\nVALUE = [ctypes.CDLL(path).get() for path in sorted(glob.glob(__path__[0] + '/*.so'))]"
    files = sources | {"setup.py": setup, "calls.h": "", "own/__init__.py": load}
    build(write_files(checkout.with_name("own"), files), prefix)
    assert read_module_value(prefix, "own") == ("[11, 22, 33]" if writes_file else "[1, 2, 3]")
    log = next(cache.get_log_path("own", "").parent.glob("own-*.log")).read_text()
    assert re.findall(r"(?m)^\[compiled \d/(\d)", log) == [str(batch_size)] * 3
