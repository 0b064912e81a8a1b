"""A tiny stack with the real one's names, dependencies and layout.

Its Python is a real interpreter, so recipes must name `PYTHON`. Its gcc passes work on to the machine's. Its nvcc
only says its version, and its libraries and torch hold no code.
"""

import shlex
import shutil
from functools import cache

from provision.compat import rules
from provision.compat.packages import load_package_rules
from provision.utils.platforms import PLATFORMS
from provision.utils.versions import get_major_version, get_release_series
from tests.support.archives import Link, make_conda_package, make_wheel
from tests.support.interpreters import get_interpreter

PYTHON = "3.11"  # the one version that torch has wheels for from 1.13 to 2.16
CUDA_RECIPE = f'[stack]\npython = "{PYTHON}"\ncuda = "12.8"\n'
TORCH_RECIPE = f'{CUDA_RECIPE}torch = "2.9"\n'

TOOLKITS = ("12.6.85", "12.8.93", "13.0.88")
GCCS = ("9.5.0", "11.4.0", "12.4.0", "13.4.0", "14.4.0", "15.3.0")
TORCH_LIBRARIES = ("cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "nvrtc", "nvtx")
_ABI = f"cp{PYTHON.replace('.', '')}"
_WHEEL_PLATFORMS = {"linux-64": "manylinux_2_28_x86_64", "linux-aarch64": "manylinux_2_28_aarch64"}
_HEADERS = {"cublas": "cublas_v2.h", "curand": "curand_kernel.h", "cusolver": "cusolverDn.h", "nvtx": "nvToolsExt.h"}


def populate_mirror(mirror):
    """For all three platforms: Python, gcc, CUDA 12.6, 12.8 and 13.0 with their libraries, and torch 2.9."""
    for platform in PLATFORMS:
        mirror.add_conda("conda-forge", *make_system_packages(platform))
        for nvcc in TOOLKITS:
            mirror.add_conda("conda-forge", *make_toolkit_packages(nvcc, platform))
    mirror.add_wheels("pypi", *make_pure_wheels(), *make_cuda_wheels("12.8"))
    for platform in PLATFORMS:
        tag = f"{_ABI}-{_ABI}-{_WHEEL_PLATFORMS.get(platform, 'win_amd64')}"
        for release in ("2.9.0", "2.9.1"):
            if platform == "linux-64":
                mirror.add_wheels("pypi", *make_torch_family(release, "12.8", tag))
            for variant, cuda in (("cu126", "12.6"), ("cu128", "12.8"), ("cu130", "13.0")):
                mirror.add_wheels(
                    f"pytorch-{variant}", *make_torch_family(f"{release}+{variant}", cuda, tag), uploaded=None
                )
    mirror.add_wheels("pypi", *make_cuda_wheels("12.6"), *make_cuda_wheels("13.0"))


def make_python_package(version=f"{PYTHON}.0", platform="linux-64"):
    """It runs in its prefix as a virtual environment's does."""
    release = get_release_series(version)
    real = get_interpreter(release)
    files = {
        "pyvenv.cfg": f"home = {real.parent}\n",
        f"bin/python{release}": f'#!{shutil.which("bash")}\nexec -a "$0" {shlex.quote(str(real))} "$@"\n',
        "bin/python": Link(f"python{release}"),
        "bin/python3": Link(f"python{release}"),
        f"lib/python{release}/site-packages/README.txt": version,
    }
    files = {"python.exe": version} if platform == "win-64" else files
    return make_conda_package("python", version, files, build="0_cpython", subdir=platform)


@cache
def make_system_packages(platform):
    """Python, compilers, and the run-time packages that real CUDA records depend on."""
    if platform == "win-64":
        runtimes = (("vc", "14.3"), ("vs2015_runtime", "14.44.35208"))
        return (
            make_python_package(platform=platform),
            *(make_conda_package(*runtime, subdir=platform) for runtime in runtimes),
        )
    packages = [make_python_package(platform=platform)]
    packages += [make_conda_package(name, "15.3.0", subdir=platform) for name in ("libgcc-ng", "libstdcxx-ng")]
    packages += [
        make_conda_package(f"sysroot_{platform}", glibc, subdir="noarch", depends=[f"__glibc >={glibc}"])
        for glibc in ("2.17", "2.28", "2.34")
    ]
    for version in GCCS:
        for name, tool, needs in (
            ("gcc", "gcc", f"sysroot_{platform}"),
            ("gxx", "g++", f"gcc_impl_{platform} {version}"),
        ):
            script = (
                f'#!/bin/sh\ncase "$1" in\n--version) echo "{tool} (stand-in) {version}";;\n'
                f'-dumpversion|-dumpfullversion) echo {version};;\n*) exec {shutil.which(tool)} "$@";;\nesac\n'
            )
            files = {f"bin/{PLATFORMS[platform].gcc_triplet}-{tool}": script}
            packages.append(
                make_conda_package(f"{name}_impl_{platform}", version, files, subdir=platform, depends=[needs])
            )
    return tuple(packages)


@cache
def make_toolkit_packages(nvcc, platform):
    """One release, split as conda-forge splits it."""
    release = get_release_series(nvcc)
    cap = [f"gcc_impl_{platform} >=6,<{rules.find_toolkit(release).channels['conda-forge'] + 1}.0a0"]
    parts = {
        "cuda-nvcc-impl": ["cuda-nvcc-tools", f"cuda-crt-dev_{platform}", "cuda-cudart-dev"],
        "cuda-nvcc-tools": ["cuda-nvvm-tools"],
        "cuda-cudart-dev": ["cuda-cudart", f"cuda-cudart-dev_{platform}"],
        f"cuda-cudart-dev_{platform}": [f"cuda-cccl_{platform}"],
        **{name: [] for name in ("cuda-nvvm-tools", "cuda-cudart", "cuda-profiler-api", "cuda-cuobjdump")},
        **{f"cuda-{name}_{platform}": [] for name in ("crt-dev", "cccl", "driver-dev")},
    }
    for library in load_package_rules().library.values():
        parts |= {library.conda: []} | ({library.dev: [library.conda]} if library.dev else {})
    return (
        make_conda_package(
            "cuda-version", release, subdir="noarch", constrains=[f"__cuda >={get_major_version(release)}"]
        ),
        *(
            make_conda_package(
                name,
                nvcc,
                make_cuda_files(name, nvcc, platform),
                subdir="noarch" if name.endswith(platform) else platform,
                depends=[f"cuda-version {release}.*", *needs],
                constrains=cap if name == "cuda-nvcc-tools" else [],
            )
            for name, needs in parts.items()
        ),
    )


def make_cuda_files(name, version, platform, *, flat=False):
    """What the CUDA package `name` holds. `flat` is the layout of the nvidia channel through 12.4."""
    release, target = get_release_series(version), f"targets/{PLATFORMS[platform].cuda_target}/"
    windows = platform == "win-64"
    top = "Library/" if windows and not flat else ""
    root = top if windows or flat else target
    include = f"{root}include/"
    cccl = include + (target if windows and not flat else "") + ("cccl/" if get_major_version(release) >= 13 else "")
    number = get_major_version(release) * 1000 + int(release.partition(".")[2]) * 10

    def make_tool_files(*names, directory="bin"):
        script = f'#!/bin/sh\necho "Cuda compilation tools, release {release}, V{version}"\n[ "$1" = --version ]\n'
        return {f"{top}{directory}/{name}{'.exe' if windows else ''}": script for name in names}

    def make_library_files(stem):
        file = f"lib{stem}.so.{get_major_version(release)}"
        if windows:
            return {f"{top}bin/{stem}64_{get_major_version(release)}.dll": version}
        return {f"{root}lib/{file}": version} | ({} if flat else {f"lib/{file}": Link(f"../{root}lib/{file}")})

    def is_linkable(stem):
        if windows:
            return {f"{root}lib/{'x64/' if get_major_version(release) >= 13 else ''}{stem}.lib": version}
        return {f"{root}lib/lib{stem}.so": Link(f"lib{stem}.so.{get_major_version(release)}")}

    compiler = make_tool_files("nvcc", "ptxas", "fatbinary", "nvlink", "cudafe++", "bin2c")
    compiler |= {f"{top}bin/nvcc.profile": "TOP = $(_HERE_)/..\n", f"{top}bin/crt/link.stub": ""}
    nvvm = make_tool_files("cicc", directory="nvvm/bin") | {f"{top}nvvm/libdevice/libdevice.10.bc": version}
    crt = {f"{include}crt/host_config.h": _render_host_config(release)}
    headers = {
        f"{include}cuda.h": f"#define CUDA_VERSION {number}\n",
        f"{include}cuda_runtime_api.h": f"#define CUDART_VERSION {number}\n",
        f"{include}cuda_runtime.h": '#include "cuda_runtime_api.h"\n',
    }
    cub = {f"{cccl}{path}": f"// {version}\n" for path in ("cub/version.cuh", "thrust/version.h", "cuda/version")}
    driver = {f"{root}lib/{'cuda.lib' if windows else 'stubs/libcuda.so'}": version}
    contents = {
        "cuda-nvcc-tools": compiler,
        "cuda-nvvm-tools": nvvm,
        f"cuda-crt-dev_{platform}": crt,
        "cuda-cudart": make_library_files("cudart"),
        f"cuda-cudart-dev_{platform}": headers | is_linkable("cudart"),
        f"cuda-cccl_{platform}": cub,
        f"cuda-driver-dev_{platform}": driver,
        "cuda-profiler-api": {f"{include}cuda_profiler_api.h": version},
        "cuda-cuobjdump": make_tool_files("cuobjdump"),
    }
    if flat:
        contents |= {"cuda-nvcc": compiler | nvvm | crt, "cuda-cudart-dev": headers | is_linkable("cudart")}
        contents |= {"cuda-cccl": cub, "cuda-thrust": cub, "cuda-driver-dev": driver}
    for key, entry in load_package_rules().library.items():
        contents[entry.conda] = {path: data for stem in entry.link for path, data in make_library_files(stem).items()}
        development = {path: data for stem in entry.link for path, data in is_linkable(stem).items()}
        development[include + _HEADERS.get(key, f"{key}.h")] = version
        contents[entry.dev or entry.conda] = contents.get(entry.dev or entry.conda, {}) | development
    return contents.get(name) or {f"share/{name}.txt": version}


def _render_host_config(release):
    known = rules.find_toolkit(release)
    if not known:  # a library's own version
        return ""
    oldest, newest = (int(entry.replace(".", "")) for entry in known.msvc)
    gates = (
        f"__GNUC__ > {known.gcc[1]}",
        f"(__clang_major__ >= {known.clang + 1})",
        f"_MSC_VER < {oldest} || _MSC_VER >= {newest + 1}",
    )
    return "".join(f"#if {gate}\n#error -- unsupported compiler version!\n#endif\n" for gate in gates)


@cache
def make_pure_wheels():
    versions = {"pip": ["26.3"], "setuptools": ["69.5.1", "84.2.1"], "wheel": ["0.48.0"], "ninja": ["1.13.2"]}
    versions |= {"numpy": ["1.26.4", "2.6.0"], "filelock": ["4.7.0"], "six": ["1.16.0", "1.17.0"]}
    return tuple(make_wheel(name, number) for name, numbers in versions.items() for number in numbers)


@cache
def make_cuda_wheels(cuda):
    """The dependencies of torch's Linux wheels. From CUDA 13 they share one directory and have no suffix."""
    contents = {"nvidia-cuda-runtime": ("cuda_runtime_api.h", ("cudart",))}
    for key in TORCH_LIBRARIES:
        contents[load_package_rules().library[key].wheel] = (
            _HEADERS.get(key, f"{key}.h"),
            load_package_rules().library[key].link,
        )
    packages = []
    for name, (header, stems) in contents.items():
        shared = get_major_version(cuda) >= 13 and name != "nvidia-cudnn"
        directory = f"nvidia/cu{get_major_version(cuda)}" if shared else name.replace("-", "/", 1).replace("-", "_")
        files = {f"{directory}/include/{header}": f"// wheel for {cuda}\n"}
        files |= {f"{directory}/lib/lib{stem}.so.{get_major_version(cuda)}": f"wheel for {cuda}" for stem in stems}
        packages.append(make_wheel(name if shared else f"{name}-cu{get_major_version(cuda)}", f"{cuda}.1", files))
    return tuple(packages)


def make_torch_wheel(version, cuda, tag, *, libraries=True):
    """Without `libraries` it is like the wheels that carry their own, as those before 2.2 on the PyTorch indexes."""
    files = {
        "torch/__init__.py": "from torch import version\nfrom torch.version import __version__\n",
        "torch/version.py": f"from typing import Optional\n__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\n",
    }
    pins = [f"{entry.name}=={cuda}.1; sys_platform == 'linux'" for entry in make_cuda_wheels(cuda)] if libraries else []
    return make_wheel("torch", version, files, requires=["filelock", *pins], tag=tag)


@cache
def make_torch_family(version, cuda, tag):
    release, plus, variant = version.partition("+")
    others = rules.find_torch_series(release).releases[release]
    return (
        make_torch_wheel(version, cuda, tag),
        *(
            make_wheel(name, number + plus + variant, requires=[f"torch=={release}"], tag=tag)
            for name, number in others.items()
        ),
    )
