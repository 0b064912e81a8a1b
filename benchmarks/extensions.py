"""Compiling torch extensions. Each project's cache starts with hard links to the usual cache's packages."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import Side, compare
from benchmarks.versus_pixi import RECIPE, Project
from provision.utils.cache_paths import PRIVATE_DIRECTORY, get_cache_path

FIRST_RELEASE = "95f889b"
PYPI_EXTENSIONS = {
    "torchsort": "0.1.10",
    "torch-spline-conv": "1.2.2",
    "torch-linear-assignment": "0.0.6",
    "diso": "0.1.4",
    "torchlpc": "0.7.2",
}
PLAIN = ["env", "PROVISION_PLAIN_COMPILE=1"]
LOAD_INLINE = """\
import os, sys, torch.utils.cpp_extension as extension
name = f"scale_{os.urandom(4).hex()}"
kernel = sys.argv[1].partition("\\n")[2].replace("NAME", name).replace("NUMBER", str(os.getpid()))
extension.load_inline(name, f"torch::Tensor {name}(torch::Tensor x);", kernel, functions=name)
"""
SETUP = """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

module = CUDAExtension("benchmark_ops", ["binding.cpp", "scale.cu"])
setup(name="benchmark-ops", version="1", ext_modules=[module], cmdclass={"build_ext": BuildExtension})
"""
BINDING = """\
#include <torch/extension.h>
torch::Tensor scale(torch::Tensor x);
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("scale", &scale); }
"""
KERNEL = """\
#include <torch/extension.h>
template <typename T> __global__ void NAME_kernel(T* x, int64_t count) {
    int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) x[i] += NUMBER;
}
torch::Tensor NAME(torch::Tensor x) {
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "NAME", [&] {
        NAME_kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<scalar_t>(), x.numel());
    });
    return x;
}
"""


class Environment(Project):
    """A project with an installed stack. `source` is a directory with another release of provision."""

    def __init__(self, temp_directory, name, source=None):
        super().__init__(temp_directory, name)
        self.prefix, root = self.directory / ".provision", self.cache / PRIVATE_DIRECTORY
        root.mkdir(parents=True)
        for path in filter(Path.exists, map(get_cache_path, ("conda", "repodata", "uv", "seals"))):
            subprocess.run(["cp", "-al", path, root], check=True)
        self.variables |= {"PROVISION_CACHE_DIR": str(root), "XDG_CACHE_HOME": str(self.cache)}
        self.variables |= {"PYTHONPATH": str(source)} if source else {}
        self.command = [sys.executable, "-m", "provision"]
        self.write_recipe()
        self.run("create", "--no-verify")
        self.run("run", "python", "-c", "import setuptools.build_meta, torch.utils.cpp_extension")  # writes bytecode

    def write_recipe(self, extension=""):
        (self.directory / "provision.toml").write_text(f"{RECIPE}[extensions]\n{extension}")

    def run(self, *arguments):
        """Return the seconds that the provision command took."""
        return self.make_side([[*self.command, *arguments]]).run().seconds

    def build_from_pypi(self, name, version):
        self.write_recipe(f'{name} = "{version}"')
        self.run("lock")
        return self.run("create", "--no-verify")


def write_kernel(directory, name):
    number = str(int.from_bytes(os.urandom(3)))
    (directory / f"{name}.cu").write_text(KERNEL.replace("NAME", name).replace("NUMBER", number))


def measure_kernel_edit(temp_directory, runs):
    environment = Environment(temp_directory, "edit")
    project, bare = environment.directory / "project", environment.directory / "bare"
    project.mkdir()
    (project / "setup.py").write_text(SETUP)
    (project / "binding.cpp").write_text(BINDING)
    write_kernel(project, "scale")
    shutil.copytree(project, bare)
    environment.run("build", project)
    # The two commands that torch's own build runs to compile `scale.cu` and to link.
    environment.run("run", *PLAIN, "sh", "-c", "cd bare && python setup.py build_ext > log")
    lines = (bare / "log").read_text().splitlines()
    compiling = next(line for line in lines if "nvcc " in line and "scale.cu" in line).rpartition("/compiler-cache ")[2]
    script = f"{compiling} && {shlex.join(next(line for line in lines if ' -shared ' in line).split())}"
    command, variables = environment.command, environment.variables
    sides = [
        Side("provision", [[*command, "build"]], project, variables, lambda: write_kernel(project, "scale")),
        Side("nvcc and the linker", [[*command, "run", "sh", "-c", script]], bare, variables),
    ]
    compare("One kernel edit", sides, runs)


def measure_load_inline(temp_directory, runs):
    environment = Environment(temp_directory, "inline")
    sides = [
        Side(
            name,
            [[*environment.command, "run", *prefix, "python", "-c", LOAD_INLINE, KERNEL]],
            environment.directory,
            environment.variables,
        )
        for name, prefix in (("provision", []), ("plain torch", PLAIN))
    ]
    compare("`load_inline` of a new kernel", sides, max(runs, 5))  # the first two also fill the header caches


def measure_pypi_extensions(temp_directory, runs):
    """Each is built once."""
    (source := temp_directory / "first-release").mkdir()
    script = f"git archive {FIRST_RELEASE} | tar -xC {shlex.quote(str(source))}"
    subprocess.run(script, shell=True, check=True, cwd=Path(__file__).parents[1])
    current, released = Environment(temp_directory, "current"), Environment(temp_directory, "released", source)
    pip = ["pip", "wheel", "--no-build-isolation", "--no-deps", "--no-cache-dir"]
    ratios = []
    print(f"\nExtensions from PyPI: seconds for provision, for {FIRST_RELEASE} and for pip")
    for name, version in PYPI_EXTENSIONS.items():
        seconds = [environment.build_from_pypi(name, version) for environment in (current, released)]
        seconds.append(current.run("run", *PLAIN, "FORCE_CUDA=1", *pip, f"--no-binary={name}", f"{name}=={version}"))
        print(f"  {name:34}", *(f"{value:8.1f}" for value in seconds), flush=True)
        ratios.append([value / seconds[0] for value in seconds])
    print(
        f"  {'geometric mean':34}", *(f"{statistics.geometric_mean(side):7.2f}x" for side in zip(*ratios, strict=True))
    )


def measure_shared_cache(temp_directory, runs):
    """Each side runs once."""
    users = [Environment(temp_directory, name) for name in ("first user", "second user")]
    seconds = []
    for user in users:
        user.variables["PROVISION_SHARED_CACHE"] = str(temp_directory / "shared")
        seconds.append(user.build_from_pypi("torch-scatter", "2.1.2"))
        user.run("cache", "push")
    print(f"\ntorch-scatter: built in {seconds[0]:.1f} s, shared in {seconds[1]:.1f} s: {seconds[0] / seconds[1]:.1f}x")
