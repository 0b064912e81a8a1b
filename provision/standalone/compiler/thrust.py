"""A replacement for `thrust/complex.h`, which is a quarter of the parse time of a pruned `.cu` file.

Thrust defines empty device variables, and the addresses in machine code would shift without them. So nvcc lists them
once, and the replacement defines the same ones in the same order.
"""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .options import (
    FORCED_INCLUDE_OPTIONS,
    PREPROCESSOR_OPTIONS,
    is_nvcc,
    parse_option,
    remove_input_and_outputs,
    remove_options,
)
from .sources import Sources
from .storage import compute_digest, describe_toolchain, ensure_entry

INCLUDE_LINE = "#include <thrust/complex.h>"
OTHER_INCLUDE = re.compile(r"#\s*include\s*[<\"](thrust/(?!complex\.h)|cub/|cuda/|cooperative_groups)")
MAX_BYTES = 1_000_000
_USE = re.compile(r"(?i:thrust|complex|cccl|libcudacxx|\bcub(\b|_))|\bcuda\s*::\s*std\b")
_EMPTY_VARIABLE = re.compile(r"\.global \.align 1 \.b8 _ZN(\d+_INTERNAL_\w+)E\[1\];")
_FUNCTIONS = "abs acos acosh asin asinh atan atanh cos cosh exp log log10 polar pow proj sin sinh sqrt tan tanh"
# Torch's templates name these. Instantiating one is an error, and therefore a compile with Thrust.
_DECLARATIONS = (
    "#pragma once\n#pragma GCC system_header\nstruct PrunedVariable {};\n"
    "namespace thrust {\ntemplate <class> struct complex;\n"
    + "".join(f"template <class... T> void {name}(T...) = delete;\n" for name in _FUNCTIONS.split())
    + "}\n"
)


def find_replacement(directory: Path, sources: Sources, argv: Sequence[str]) -> str:
    """The text of the replacement. It is empty if the command needs the real header."""
    text = " ".join([sources.code, *parse_option(argv, "-D")])
    if not is_nvcc(argv) or not sources.source.endswith(".cu") or _USE.search(text) or OTHER_INCLUDE.search(text):
        return ""
    command = remove_options(remove_input_and_outputs(argv, sources.source), *FORCED_INCLUDE_OPTIONS)
    roots = [os.path.realpath(path) for path in parse_option(argv, "-I", "-isystem") if Path(path, "thrust").exists()]
    key = [remove_options(command, *PREPROCESSOR_OPTIONS), roots, describe_toolchain(directory, argv)]
    entry = directory / "thrust" / compute_digest(key)
    ensure_entry(entry, lambda: {"definitions": _generate_definitions(command)}, MAX_BYTES)
    definitions = (entry / "definitions").read_text()
    return definitions and _DECLARATIONS + definitions


def _generate_definitions(command: Sequence[str]) -> str:
    """Empty unless the header's device code is only empty variables, and the same for every architecture."""
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "variables.cu")
        source.write_text(f"{INCLUDE_LINE}\n")
        outputs = ["-fatbin", "-o", f"{source}.fatbin", "--keep", "--keep-dir", directory]
        if subprocess.run([*command, str(source), *outputs], capture_output=True).returncode:
            return ""
        listings = {
            tuple(re.findall(r"(?m)^(?!//|\.version|\.target|\.address_size)\S.*", path.read_text()))
            for path in Path(directory).glob("*.ptx")
        }
    if len(listings) != 1:
        return ""
    definitions = list(map(_format_definition, listings.pop()))
    return "".join(definitions) + "\n" if all(definitions) else ""


def _format_definition(ptx_line: str) -> str:
    """The C++ definition that compiles to `ptx_line`, or nothing."""
    match = _EMPTY_VARIABLE.fullmatch(ptx_line)
    mangled, names = match[1] if match else "?", []
    while mangled:
        length = re.match(r"\d+", mangled)
        if not length:
            return ""
        end = length.end() + int(length[0])
        names.append(mangled[length.end() : end])
        mangled = mangled[end:]
    _, *namespaces, variable = names
    # An anonymous namespace has another name in each file, which would keep files from sharing a precompiled header.
    opening = "".join(f"namespace {re.sub('^_GLOBAL__N_.*', 'anonymous', name)} {{ " for name in namespaces)
    return f"{opening}__device__ constexpr ::PrunedVariable {variable}{{}}; {'}' * len(namespaces)}\n"
