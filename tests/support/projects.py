"""Source trees and git repositories for tests of extensions."""

import subprocess


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    return directory


def run_git(directory, *arguments):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", *settings, *arguments], cwd=directory, text=True).strip()


def commit_files(directory, files, tag=None):
    """Add `files` to the repository at `directory`, which is made if need be, and return the commit."""
    run_git(write_files(directory, files), "init", "--quiet", "--initial-branch=main")
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--quiet", "--message=change")
    if tag:
        run_git(directory, "tag", "--annotate", "--message=release", tag)
    return run_git(directory, "rev-parse", "HEAD")


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class EventRecorder(list):
    """A listener that remembers."""

    __call__ = list.append

    def pop_built_names(self):
        """The names of what was compiled since the last call."""
        titles = [event.title for event in self if getattr(event, "state", "") == "done"]
        self.clear()
        return [title.removeprefix("Building ") for title in titles if title.startswith("Building ")]

    def join_notices(self):
        return "\n".join(getattr(event, "text", "") for event in self)


_BACKEND = """\
import os, pathlib, tomllib, zipfile

def build_editable(directory):
    build_wheel(directory, editable=True)

def build_wheel(directory, editable=False):
    project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
    exec(pathlib.Path("hook.py").read_text())
    stem = f"{project['name']}-{project['version']}"
    with zipfile.ZipFile(f"{directory}/{stem}-py3-none-any.whl", "w") as wheel:
        if editable:
            wheel.writestr(f"{stem}.pth", os.getcwd())
        for path in [] if editable else pathlib.Path(project["name"]).rglob("*.*"):
            wheel.write(path)
        metadata = "Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n".format(**project)
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
"""


def make_pure_project(name, code="VALUE = 1", *, requires=(), hook="", version="1.0"):
    """With a backend of its own, since the fake stack has no setuptools. `hook` runs during the build."""
    declared = f"""\
[build-system]
build-backend = "backend"
backend-path = ["."]
[project]
name = "{name}"
version = "{version}"
dependencies = {list(requires)}
"""
    return {"pyproject.toml": declared, "backend.py": _BACKEND, "hook.py": hook, f"{name}/__init__.py": code}


# Like most CUDA projects without torch, it teaches setuptools about nvcc. Like many, it has a list of GPUs built in.
_SETUP = """\
import os, glob
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    def build_extensions(self):
        compiler, usual = self.compiler, self.compiler._compile
        compiler.src_extensions.append(".cu")

        def compile(output, source, suffix, arguments, more, options):
            if suffix != ".cu":
                return usual(output, source, suffix, arguments, more, options)
            gpus = ["-gencode=arch=compute_75,code=sm_75", "-gencode=arch=compute_80,code=sm_80"]
            compiler.spawn(["nvcc", "-Xcompiler=-fPIC", *gpus, *options, "-c", source, "-o", output])

        compiler._compile = compile
        super().build_extensions()

module = Extension(
    "NAME._core",
    ["module.cpp"] + ([] if os.getenv("NO_CUDA") else glob.glob("*.cu")),
    libraries=["cudart", *os.getenv("LIBRARIES", "").split()],
    library_dirs=os.getenv("DIRECTORIES", "").split(),
    runtime_library_dirs=os.getenv("DIRECTORIES", "").split(),
    include_dirs=os.getenv("DIRECTORIES", "").split(),
    define_macros=[("EXTRA", os.getenv("EXTRA", "0"))],
    extra_compile_args=os.getenv("HOST_FLAGS", "").split(),
    extra_link_args=["-Wl,--no-as-needed"] * bool(os.getenv("LIBRARIES")),
)
setup(name="NAME", version="1.0", packages=["NAME"], ext_modules=[module], cmdclass={"build_ext": Build})
"""
_MODULE = """\
#include <Python.h>
int value();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core"};
PyMODINIT_FUNC PyInit__core() {
    PyObject* module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "VALUE", value() + EXTRA);
    return module;
}
"""


def make_kernel_source(value):
    return f"""\
#include "factor.h"
__global__ void scale(float* x) {{ x[threadIdx.x] *= FACTOR; }}
void launch(float* x) {{ scale<<<1, 32>>>(x); }}
int value() {{ int version = 0; cudaRuntimeGetVersion(&version); return version ? ({value}) * FACTOR : -1; }}
"""


def make_cuda_project(name="tiny"):
    """Its `VALUE` is 1, by way of a call into the CUDA runtime."""
    return {
        "setup.py": _SETUP.replace("NAME", name),
        "module.cpp": _MODULE,
        "kernel.cu": make_kernel_source(1),
        "factor.h": "#define FACTOR 1\n",
        f"{name}/__init__.py": "from ._core import VALUE\n",
    }


def read_module_value(prefix, module):
    """`module.VALUE` under the environment's Python, as text; None if it does not import."""
    command = [prefix / "bin/python", "-I", "-c", f"import {module}; print({module}.VALUE)"]
    return subprocess.run(command, capture_output=True, text=True, env={}).stdout.strip() or None
