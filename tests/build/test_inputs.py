"""A build sees what pip's would, and its result is reused only while everything that it read is unchanged."""

import os
import shutil
import subprocess

import pytest

from provision import api
from tests.conftest import run_provision
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import commit_files, make_pure_project, read_module_value, write_files

SET_VALUE = "pathlib.Path('demo/__init__.py').write_text('VALUE = ' + repr(%s))"
MODULE = """\
#include <Python.h>
int get_value();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native"};
PyMODINIT_FUNC PyInit_native() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "VALUE", get_value());
    return module;
}
"""
VALUE_SOURCE = '#include "value.hxx"\nint get_value() { return VALUE; }\n'
SETUP = """\
import os, subprocess
from setuptools import Extension, setup
%s
setup(name="native", version="1", ext_modules=[Extension("native", %s)])
"""


def write_with_old_time(directory, files):
    """As unpacking an archive does, so that nothing can go by modification times."""
    for name in files:
        os.utime(write_files(directory, {name: files[name]}) / name, (1, 1))


@pytest.fixture
def build_demo(project, tmp_path):
    """Builds `checkout`, and returns whether it was cached and the value that it holds."""
    project.create()

    def build(**options):
        return api.build(tmp_path / "checkout", project.prefix, **options).cached, read_module_value(
            project.prefix, "demo"
        )

    return build


@pytest.mark.parametrize("name", ["../outside/value.txt", "site.cfg", "link/value.txt", "ignored/value.txt"])
def test_a_file_that_the_build_reads_is_an_input(build_demo, tmp_path, name):
    files = make_pure_project("demo", hook=SET_VALUE % f"open({name!r}).read()")
    commit_files(tmp_path / "checkout", files | {".gitignore": "*.cfg\n*.log\nignored/\n"})
    write_files(tmp_path / "outside", {"value.txt": ""})
    (tmp_path / "checkout/link").symlink_to(tmp_path / "outside")
    write_files(tmp_path / "checkout", {name: "1", "train.log": "1"})
    assert build_demo() == (False, "1")
    write_files(tmp_path / "checkout", {"train.log": "2"})
    assert build_demo() == (True, "1")
    write_with_old_time(tmp_path / "checkout", {name: "2"})
    assert build_demo() == (False, "2")


def test_a_file_that_the_build_looked_for_is_an_input(build_demo, tmp_path):
    write_files(tmp_path / "checkout", make_pure_project("demo", hook=SET_VALUE % f"os.path.exists('{tmp_path}/flag')"))
    assert build_demo() == (False, "False")
    (tmp_path / "flag").touch()
    assert build_demo() == (False, "True")


def test_the_absence_of_a_program_is_an_input(build_demo, tmp_path, monkeypatch):
    hook = "import subprocess\ntry: status = subprocess.call(['probe-tool'])\nexcept OSError: status = None\n"
    write_files(tmp_path / "checkout", make_pure_project("demo", hook=hook + SET_VALUE % "status"))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tmp_path}/tools")
    assert build_demo() == (False, "None")
    assert build_demo() == (True, "None")
    (write_files(tmp_path / "tools", {"probe-tool": "#!/bin/sh\nexit 3"}) / "probe-tool").chmod(0o755)
    assert build_demo() == (False, "3")


def test_package_data_behind_a_symlink_is_an_input(build_demo, tmp_path):
    hook = SET_VALUE % "[open(f'data/{name}').read() for name in sorted(os.listdir('data'))]"
    link = write_files(tmp_path / "checkout", make_pure_project("demo", hook=hook)) / "data"
    link.symlink_to(write_files(tmp_path / "first", {"a": "1"}))
    assert build_demo() == (False, "['1']")
    write_files(tmp_path / "first", {"b": "2"})
    assert build_demo() == (False, "['1', '2']")
    link.unlink()
    link.symlink_to(write_files(tmp_path / "second", {"a": "3", "b": "4"}))
    assert build_demo() == (False, "['3', '4']")


@pytest.mark.parametrize("expression", ["os.getenv('MYFLAG')", "dict(os.environ).get('MYFLAG')"])
def test_a_variable_that_the_build_reads_is_an_input(build_demo, tmp_path, monkeypatch, expression):
    write_files(tmp_path / "checkout", make_pure_project("demo", hook=SET_VALUE % expression))
    assert build_demo() == (False, "None")
    monkeypatch.setenv("MYFLAG", "1")
    assert build_demo() == (False, "1")
    assert build_demo() == (True, "1")


def test_a_variable_that_the_build_does_not_read_is_no_input(build_demo, tmp_path, monkeypatch):
    write_files(tmp_path / "checkout", make_pure_project("demo"))
    build_demo()
    monkeypatch.setenv("UNRELATED", "1")
    assert build_demo() == (True, "1")
    assert build_demo(force=True) == (False, "1")


def test_a_build_that_runs_an_unobserved_program_is_not_cached(project, tmp_path):
    hook = SET_VALUE % f"__import__('subprocess').getoutput('cat {tmp_path}/value.txt')"
    write_files(tmp_path / "demo_source", make_pure_project("demo", hook=hook))
    project.write(CUDA_RECIPE + '[extensions]\ndemo = { path = "demo_source" }\n')
    for value in "12":
        write_files(tmp_path, {"value.txt": value})
        project.create()
        assert read_module_value(project.prefix, "demo") == value


def test_a_pack_installs_where_an_outside_input_is_absent(project, tmp_path, monkeypatch):
    write_files(tmp_path / "source", make_pure_project("demo", hook=SET_VALUE % f"open('{tmp_path}/value.txt').read()"))
    write_files(tmp_path, {"value.txt": "7"})
    project.write(CUDA_RECIPE + '[extensions]\ndemo = { path = "source" }\n')
    api.pack(output=tmp_path / "demo.pack", gpus=["9.0"])
    shutil.rmtree(tmp_path / "source")
    (tmp_path / "value.txt").unlink()
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "empty-cache"))
    api.create_from_pack(tmp_path / "demo.pack", prefix=project.prefix, verify=False)
    assert read_module_value(project.prefix, "demo") == "7"


def create_real_prefix(directory, variables, python):
    recipe = f'[stack]\npython = "{python}"\ncuda = "12.8"\n[target]\ngpus = ["9.0"]\n'
    result = run_provision(
        "create", "--no-verify", cwd=write_files(directory, {"provision.toml": recipe}), env=variables
    )
    assert result.returncode == 0, result.stderr
    return directory / ".provision/env"


@pytest.fixture(scope="module")
def native_prefix(tmp_path_factory, real_variables):
    prefix = create_real_prefix(tmp_path_factory.mktemp("inputs"), real_variables, "3.12")
    yield prefix
    shutil.rmtree(prefix)


@pytest.fixture
def build_native(native_prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: (api.build(tmp_path / "checkout", native_prefix).cached, read_module_value(native_prefix, "native"))


@pytest.mark.real
@pytest.mark.parametrize(
    ("header", "preamble", "arguments"),
    [
        ("../common/value.hxx", "", '["module.cpp", "value.cpp"], include_dirs=["../common"]'),
        ("value.hxx", "", '["module.cpp", "value.cpp"]'),
        (
            "../common/value.hxx",
            'subprocess.check_call("nvcc -Xcompiler=-fPIC -I../common -c value.cpp -o value.o".split())',
            '["module.cpp"], extra_objects=["value.o"]',
        ),
    ],
    ids=["outside", "ignored", "nvcc-from-setup"],
)
def test_a_header_is_an_input(build_native, tmp_path, header, preamble, arguments):
    files = {"setup.py": SETUP % (preamble, arguments), "module.cpp": MODULE, "value.cpp": VALUE_SOURCE}
    commit_files(tmp_path / "checkout", files | {".gitignore": "*.hxx\n"})
    write_files(tmp_path / "checkout", {header: "#define VALUE 1\n"})
    assert [build_native(), build_native()] == [(False, "1"), (True, "1")]
    write_with_old_time(tmp_path / "checkout", {header: "#define VALUE 2\n"})
    assert build_native() == (False, "2")


@pytest.mark.real
def test_an_outside_static_library_is_an_input(build_native, tmp_path):
    arguments = f'["module.cpp"], libraries=["value"], library_dirs=["{tmp_path}/lib"]'
    write_files(tmp_path / "checkout", {"setup.py": SETUP % ("", arguments), "module.cpp": MODULE})
    for value in "12":
        write_files(tmp_path / "lib", {"value.cpp": f"int get_value() {{ return {value}; }}"})
        subprocess.run(
            "g++ -fPIC -c value.cpp && ar rcs libvalue.a value.o", shell=True, cwd=tmp_path / "lib", check=True
        )
        assert [build_native(), build_native()] == [(False, value), (True, value)]


@pytest.mark.real
@pytest.mark.parametrize("generator", ["Ninja", "Unix Makefiles"])
def test_an_outside_header_under_cmake_is_an_input(build_native, tmp_path, generator):
    lists = f"""\
cmake_minimum_required(VERSION 3.20)
project(value CXX)
add_library(value STATIC value.cpp)
set_target_properties(value PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(value SYSTEM PRIVATE {tmp_path}/common)
"""
    preamble = f"os.system('cmake -G \"{generator}\" -B output && cmake --build output')"
    setup = SETUP % (preamble, '["module.cpp"], extra_objects=["output/libvalue.a"]')
    write_files(
        tmp_path / "checkout",
        {"setup.py": setup, "module.cpp": MODULE, "value.cpp": VALUE_SOURCE, "CMakeLists.txt": lists},
    )
    for value in "12":
        write_with_old_time(tmp_path / "common", {"value.hxx": f"#define VALUE {value}\n"})
        assert build_native() == (False, value)


@pytest.mark.real
@pytest.mark.parametrize("python", ["3.7", "3.8", "3.15"])
def test_an_extension_builds_on_the_oldest_and_newest_python(tmp_path, real_variables, python):
    prefix = create_real_prefix(tmp_path / "project", real_variables, python)
    files = {"setup.py": SETUP % ("", '["module.cpp", "value.cpp"]'), "module.cpp": MODULE, "value.cpp": VALUE_SOURCE}
    write_files(tmp_path / "checkout", files | {"value.hxx": "#define VALUE 5\n"})
    result = run_provision("build", tmp_path / "checkout", "--prefix", prefix, env=real_variables)
    assert result.returncode == 0, result.stderr
    assert read_module_value(prefix, "native") == "5"
    shutil.rmtree(prefix)
