"""Pruned headers against real torch: each construct that pruning could change gives the plain compiler's result."""

import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from provision.environment.model import open_environment
from provision.standalone import compiler
from provision.standalone.compiler.nvcc_steps import _remove_thread_options, run_steps
from provision.standalone.compiler.precompiled import MIN_USE_COUNT, run_command
from provision.standalone.compiler.storage import ensure_entry
from tests.conftest import run_provision
from tests.support.projects import write_files

pytestmark = pytest.mark.real

# Each `static_assert` holds for the plain compiler, and would fail if the construct changed silently.
CONSTRUCTS = """\
#include <torch/extension.h>
#define CALL(left, right) at::left##right
static_assert(std::is_same_v<decltype(abs(1.5f)), float>, "the overloads of <math.h>");
static_assert(std::is_same_v<decltype(CALL(cum, sum)(at::Tensor(), 0)), at::Tensor>, "a pasted operator");
static_assert(std::is_same_v<decltype(at::max(at::Tensor(), 0)), std::tuple<at::Tensor, at::Tensor>>, "an overload");
using Factory = at::Tensor (*)(at::IntArrayRef, at::TensorOptions);
static_assert(Factory(&torch::ones) != Factory(&at::ones), "torch's factory, not ATen's");
"""
CASES = {
    "constructs": CONSTRUCTS,
    "macro": "#include <torch/extension.h>\n#ifndef TORCH_MODULE_IMPL\n#error dropped\n#endif",
    "specialization": "#include <torch/extension.h>\nusing namespace pybind11::detail;\n"
    "static_assert(!std::is_base_of_v<type_caster_generic, type_caster<at::Tensor>>);",
    "homonym": "#include <torch/extension.h>\nnamespace py = pybind11;\nvoid nn();",
    "method": "#include <ATen/ATen.h>\n#define CALL(left, right) x.left##right\n"
    "auto f(at::Tensor x) { return CALL(cum, sum)(0).add_(x) % 2; }",
    "tensor": "#include <torch/types.h>\nusing namespace torch;\nauto x = torch::tensor({{1, 2}, {3, 4}});",
    "indexing": "#include <ATen/ATen.h>\nauto f(at::Tensor x) { return at::cat({x.index({x, 0}), x}); }",
    "registration": "#include <torch/script.h>\n"
    'TORCH_LIBRARY(demo, m) { m.def("same", [](at::Tensor x) { return x; }); }',
}


@pytest.fixture(scope="module")
def environment(tmp_path_factory, real_variables):
    prefix = tmp_path_factory.mktemp("pruning") / "env"
    result = run_provision(
        "create", "torch-2.9-cu128", "--gpu", "9.0", "--no-verify", "--prefix", prefix, env=real_variables
    )
    assert result.returncode == 0, result.stderr
    yield open_environment(prefix)
    shutil.rmtree(prefix)


@pytest.fixture
def compile_source(environment, tmp_path):
    include = environment.site_packages / "torch/include"
    directories = (include, include / "torch/csrc/api/include", environment.prefix / "include/python3.12")

    def run_launcher(text):
        (source := tmp_path / "source.cpp").write_text(text)
        argv = [environment.get_gcc_tool("g++"), "-std=c++17", *(f"-I{path}" for path in directories), "-fsyntax-only"]
        command = [sys.executable, *compiler.__path__, tmp_path, *argv, "-c", source]
        return subprocess.run(command, capture_output=True, text=True)

    return run_launcher


@pytest.mark.parametrize("name", CASES)
def test_a_construct_compiles_with_pruned_headers(compile_source, tmp_path, name):
    result = compile_source(CASES[name])
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.glob("headers/*/ATen/Functions.h"))
    assert not list(tmp_path.glob("headers/*/failed-*"))


def test_a_file_that_needs_a_dropped_header_is_compiled_plainly_and_remembered(compile_source, tmp_path):
    result = compile_source("#include <torch/all.h>\nusing namespace torch;\nusing Pair = data::Example<>;")
    assert (result.returncode, result.stderr) == (0, "")
    assert len(list(tmp_path.glob("headers/*/failed-*"))) == 2  # the smallest overlay, and the next


def test_a_word_in_a_comment_of_torch_is_not_a_macro(compile_source, tmp_path):
    assert compile_source("#include <torch/extension.h>\nint is;").returncode == 0
    assert len(list(tmp_path.glob("headers/*"))) == 1


def test_load_inline_uses_pruned_headers_and_its_own_cache(environment, real_variables, tmp_path):
    script = """\
import torch, torch.utils.cpp_extension as extension
module = extension.load_inline("demo", "at::Tensor f(at::Tensor x) { return at::flip(x, 0); }", functions="f")
print(module.f(torch.arange(3)).tolist())
"""
    variables = real_variables | {"XDG_CACHE_HOME": str(tmp_path)}
    result = run_provision("run", "--prefix", environment.prefix, "python", "-c", script, env=variables)
    assert result.stdout == "[2, 1, 0]\n", result.stderr
    assert list(tmp_path.glob("torch_extensions/provision-*/demo/demo.so"))
    overlays = environment.state_directory / "compiler-cache/headers"
    assert list(overlays.glob("*/ATen"))
    assert not list(overlays.glob("*/failed-*"))


@pytest.fixture
def activated(environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", environment.get_variables())
    return environment.get_variables()


@pytest.mark.parametrize("linkage", ["extern", "static"])  # with no external definition, a module id is random
@pytest.mark.parametrize("worker_count", [1, 2])
def test_overlapped_steps_equal_nvcc(activated, tmp_path, linkage, worker_count):
    host_code = f"{linkage} void run() {{ fill<<<1, 1>>>(); }}"
    (tmp_path / "a b.h").write_text("namespace { __global__ void fill() {} }")
    (tmp_path / "k.cu").write_text(f'#include "a b.h"\n{host_code}')
    architectures = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in (80, 90)]
    argv = [activated["CUDACXX"], *architectures, "-c", "k.cu", "-MD", "-MF", "k.d", "-o"]
    subprocess.run([*argv, "plain.o"], env=activated, check=True)
    assert run_steps([*argv, "k.o"], worker_count, run_command).returncode == 0
    assert (tmp_path / "k.d").read_text().startswith("k.o: k.cu")
    assert "a\\ b.h" in (tmp_path / "k.d").read_text()
    for name in ("plain", "k"):
        subprocess.run(["objcopy", "-Obinary", "-j.nv_fatbin", f"{name}.o", f"{name}.bin"], env=activated, check=True)
    assert ((tmp_path / "k.bin").read_bytes() == (tmp_path / "plain.bin").read_bytes()) == (linkage == "extern")
    assert len(set(re.findall(rb"_ZN\d+_GLOBAL__N__\w+4fillEv", (tmp_path / "k.o").read_bytes()))) == 1


@pytest.mark.parametrize(
    ("options", "appended"), [([], " --threads=2"), (["--threads", "4"], ""), (["-t2"], ""), (["-t=0"], "-t 2")]
)
def test_steps_overlap_when_nvcc_is_given_threads(activated, tmp_path, options, appended):
    os.environ["NVCC_APPEND_FLAGS"] = appended
    (tmp_path / "k.cu").write_text("__global__ void fill() {}")
    argv = [activated["CUDACXX"], "-arch=sm_90", *options, "-c", "k.cu", "-o", "k.o"]
    assert run_steps(argv, 2, run_command).returncode == 0
    assert b"_Z4fillv" in (tmp_path / "k.o").read_bytes()


def test_the_object_cache_follows_every_input(activated, tmp_path):
    write_files(tmp_path, {"state/environment.json": "", "first/.keep": "", "system/other.h": "#define OTHER 1"})
    program = write_files(tmp_path, {"cxx": '#!/bin/sh\necho >> runs; exec "$CXX" "$@"'}) / "cxx"
    program.chmod(0o755)

    def compile_files(files):
        """Return the object's text, and whether the compiler ran."""
        write_files(tmp_path, {"runs": "", **files})
        argv = [program, "-Ifirst", "-Isecond", "-S", "-c", "a.cpp", "-MD", "-MF", "a.d", "-o", "a.s"]
        command = [sys.executable, *compiler.__path__, "state/cache", *argv]
        subprocess.run(command, env=activated | {"CPATH": "system"}, check=True)
        return int(re.search(r"\.long\s+(\d+)", (tmp_path / "a.s").read_text())[1]), bool(
            (tmp_path / "runs").read_text()
        )

    source = "#include <value.h>\n#include <other.h>\nint value = VALUE + OTHER;"
    assert compile_files({"a.cpp": source, "second/value.h": "#define VALUE 10"}) == (11, True)
    assert compile_files({"second/value.h": "#define VALUE 20"}) == (21, True)
    assert compile_files({"second/value.h": "#define VALUE 10"}) == (11, False)
    assert compile_files({"system/other.h": "#define OTHER 2"}) == (12, True)
    assert compile_files({"first/value.h": "#define VALUE 30"}) == (32, True)
    assert compile_files({"state/environment.json": "other packages"}) == (32, True)
    assert compile_files({"a.cpp": source + "auto time = __TIME__;"}) == compile_files({}) == (32, True)


def test_kept_headers_and_replaced_thrust_give_the_plain_code(environment, activated, tmp_path):
    """The kernel's assertion puts addresses of device variables into its machine code."""
    source = """\
#include <c10/core/ScalarType.h>
__device__ int counter;
__global__ void add(c10::Half* x) { assert(x); atomicAdd(&counter, NUMBER); *x += sinf(counter); }
const char* get_name() { return c10::toString(c10::ScalarType(NUMBER)); }
"""
    include = environment.site_packages / "torch/include"
    launcher = [environment.python, *compiler.__path__, tmp_path / "cache"]

    def run_tool(*command):
        return subprocess.run(command, env=activated, check=True, capture_output=True).stdout

    def read_code(name, number, *prefix):
        tool, text = activated["CUDACXX" if name == "k.cu" else "CXX"], source.replace("NUMBER", str(number))
        write_files(tmp_path, {name: text if name == "k.cu" else re.sub("(?m)^__.*", "", text)})
        run_tool(*prefix, tool, "-std=c++17", f"-I{include}", "-c", name, "-MD", "-MF", "k.d", "-o", "k.o")
        assert re.match(rf"k\.o ?: {name}.*ScalarType", (tmp_path / "k.d").read_text(), re.DOTALL)
        run_tool("objcopy", "-Obinary", "-j.text", "k.o", "k.text")
        return (tmp_path / "k.text").read_bytes(), name == "k.cu" and run_tool("cuobjdump", "-sass", "k.o")

    for name in ("k.cpp", "k.cu"):
        for number in range(MIN_USE_COUNT):
            read_code(name, number, *launcher)
        (entry,) = tmp_path.glob("cache/precompiled/*")
        os.utime(entry, (0, 0))
        assert read_code(name, 7, *launcher) == read_code(name, 7)
        assert entry.stat().st_mtime > 0
        shutil.rmtree(entry)
    assert "pruned_thrust_complex.h" in "".join(
        path.read_text() for path in tmp_path.glob("cache/headers/**/complex.h")
    )
    assert not list(tmp_path.glob("cache/headers/*/failed-*")) + list(tmp_path.glob("cache/headers/*/diagnostics-*"))


def test_preprocessed_texts_differ_by_the_macros_that_can_matter(environment, activated, tmp_path):
    (tmp_path / "a.cpp").write_text("#include <torch/extension.h>\nint value = VALUE;")
    include = environment.site_packages / "torch/include"
    directories = (include, include / "torch/csrc/api/include", environment.prefix / "include/python3.12")

    def preprocess_source(*definitions):
        argv = [
            activated["CXX"],
            *(f"-I{path}" for path in directories),
            *definitions,
            "-c",
            "a.cpp",
            "-E",
            "-o",
            "a.ii",
        ]
        subprocess.run([sys.executable, *compiler.__path__, "cache", *argv], env=activated, check=True)
        return (tmp_path / "a.ii").read_bytes()

    text = preprocess_source()
    assert b"cache/headers/" in text
    assert preprocess_source("-DWITH_CUDA") == text
    assert preprocess_source("-DVALUE=1") != text
    assert preprocess_source("-DUSE_DISTRIBUTED") != text  # only a dropped header tests it


BUILD_SIBLINGS = """\
import os, pathlib, sys
sys.path.insert(0, sys.argv[1])
from standalone.build.commands import Command
from standalone.build.objects import ObjectStore
commands = [Command(os.getcwd(), (*sys.argv[2:], "-c", f"{index}.cpp")) for index in range(4)]
for command, path in ObjectStore(pathlib.Path("objects").absolute(), 1, False).compile(commands).items():
    path.rename(f"{command.source}.o")
"""


def test_the_files_of_a_build_share_one_precompiled_header(environment, activated, tmp_path):
    """They name different operators, and one includes a further header."""
    names = ("cumsum", "flip", "softmax", "unsqueeze")
    for index, name in enumerate(names):
        includes = "#include <ATen/ATen.h>\n" + "#include <csetjmp>\n" * (index == 1)
        (tmp_path / f"{index}.cpp").write_text(f"{includes}auto call_{name}(at::Tensor x) {{ return x.{name}(0); }}")
    program = write_files(tmp_path, {"g++": '#!/bin/sh\necho "$@" >> runs; exec "$CXX" "$@"'}) / "g++"
    program.chmod(0o755)
    argv = [program, "-std=c++17", f"-I{environment.site_packages / 'torch/include'}"]
    script = [environment.python, "-c", BUILD_SIBLINGS, Path(compiler.__file__).parents[2]]
    subprocess.run([*script, *argv], env=activated, check=True)
    runs = [line for line in (tmp_path / "runs").read_text().splitlines() if " -E" not in line]
    assert ["c++-header" in line for line in runs] == [True, False, False, False, False]
    assert all("remainder.ii" in line for line in runs[1:])
    for index, name in enumerate(names):
        symbols = subprocess.check_output(["nm", "-C", f"{index}.cpp.o"], env=activated, text=True)
        assert re.findall(r" T (\w+)", symbols) == [f"call_{name}"]
        assert f" U at::_ops::{name}" in symbols
    assert not list(tmp_path.glob("objects/**/*.gch"))


def test_concurrent_compiles_generate_an_entry_once(tmp_path):
    calls = []

    def generate_files():
        calls.append(None)
        time.sleep(0.2)
        return {"name": "text"}

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: ensure_entry(tmp_path / "entry", generate_files, 10**6), range(3)))
    assert (len(calls), (tmp_path / "entry/name").read_text()) == (1, "text")
    assert os.listdir(tmp_path) == ["entry"]


def test_only_nvcc_thread_options_are_removed():
    argv = ["nvcc", "-Xlinker", "-t", "-DA", "-time", "a.csv", "-t2.cu"]
    assert _remove_thread_options([*argv, "--threads", "4", "-t2", "--threads=0", "-t", "8"]) == argv
