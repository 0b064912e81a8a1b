"""Links against an old libstdc++ ABI with a new compiler, as manylinux requires.

The linker finds a stub of `libstdc++.so.6` that has only the symbols of the target system, and takes newer ones from
the static library. The C++ runtime's state, such as its locales, stays shared with torch.
"""

import re
from pathlib import Path

from provision.build.target import BuildTarget
from provision.utils.errors import RefusedError
from provision.utils.files import write_atomically
from provision.utils.process import run_process
from provision.utils.versions import parse_version

# The newest symbol versions that auditwheel's policy allows, by glibc.
_SYMBOL_LIMITS = {
    "2.17": {"GLIBCXX": "3.4.19", "CXXABI": "1.3.7"},
    "2.28": {"GLIBCXX": "3.4.24", "CXXABI": "1.3.11"},
}
# From gcc 13, <iostream> leaves the initialization of `std::cout` to the library, and refers to this symbol.
_STREAM_INITIALIZER = """\
#include <ios>
static std::ios_base::Init initializer;
extern "C" __attribute__((visibility("hidden"))) void _ZSt21ios_base_library_initv() {}
"""


def prepare_cxx_runtime(glibc: str, target: BuildTarget) -> Path:
    """Return a directory that, as the first `-L`, provides `-lstdc++` for a system with `glibc`."""
    baseline = "2.17" if parse_version(glibc) < parse_version("2.28") else "2.28"
    directory = target.prefix / "provision-meta" / f"libstdc++-{baseline}-{target.toolchain['compiler'].split()[-1]}"
    if (directory / "libstdc++.so").exists():
        return directory
    tools = target.cuda_home / "bin"

    def run_tool(name: str, *arguments: str | Path) -> str:
        if not (result := run_process([tools / name, *arguments], env=target.variables, cwd=directory)).ok:
            raise RefusedError(f"cannot prepare libstdc++ for glibc {glibc}: {result.output.strip()[-400:]}")
        return result.output.strip()

    directory.mkdir(exist_ok=True)
    shared, static = (run_tool("g++", f"-print-file-name=libstdc++.{suffix}") for suffix in ("so", "a"))
    assembly: list[str] = []
    versions: dict[str, list[str]] = {}
    symbols = re.findall(r"(?m) (\w) (\w+)@@(GLIBCXX|CXXABI)_([\d.]+)$", run_tool("nm", "-D", "--defined-only", shared))
    for kind, name, family, version in symbols:
        if parse_version(version) <= parse_version(_SYMBOL_LIMITS[baseline][family]):
            is_function, is_thread_local = kind in "TWi", name in ("_ZSt11__once_call", "_ZSt15__once_callable")
            section = ".text" if is_function else '.section .tbss,"awT",%nobits' if is_thread_local else ".data"
            symbol_type = "function" if is_function else "tls_object" if is_thread_local else "object"
            assembly.append(f"{section}\n.globl {name}\n.type {name},%{symbol_type}\n.size {name},8\n{name}: .zero 8\n")
            versions.setdefault(f"{family}_{version}", []).append(f"{name};")
    (directory / "stub.s").write_text("".join(assembly))
    (directory / "stub.map").write_text(
        "".join(f"{name} {{ {' '.join(names)} }};\n" for name, names in versions.items())
    )
    (directory / "streams.cpp").write_text(_STREAM_INITIALIZER)
    linker_flags = "-Wl,-soname,libstdc++.so.6,--version-script=stub.map"
    run_tool("gcc", "-shared", "-nostdlib", linker_flags, "stub.s", "-o", "stub.so")
    run_tool("g++", "-fPIC", "-c", "streams.cpp")
    run_tool("ar", "rcs", "libstreams.a", "streams.o")
    write_atomically(directory / "libstdc++.so", f"GROUP({directory}/stub.so {directory}/libstreams.a {static})\n")
    return directory
