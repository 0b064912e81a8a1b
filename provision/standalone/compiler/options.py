"""Reads and edits the options of a gcc or nvcc command."""

from __future__ import annotations

import os
from collections.abc import Sequence

DEPFILE_OPTIONS = ("-MF", "--dependency-output")
TARGET_OPTIONS = ("-MT", "-MQ", "--dependency-target-name")
FORCED_INCLUDE_OPTIONS = ("-include", "--pre-include")
PREPROCESSOR_OPTIONS = ("-D", "-U", "-I", "-isystem", "-iquote", *FORCED_INCLUDE_OPTIONS)
# nvcc's parts then spend less time in the allocator, and on page faults.
TUNING_VARIABLES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000"}
_DEPFILE_SWITCHES = (
    *("-MD", "-MMD", "-MP"),
    *("--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile"),
)


def parse_option(argv: Sequence[str], *names: str) -> list[str]:
    """The values of the options `names`, attached or separate."""
    return [
        argument[len(name) :].lstrip("=") or following
        for argument, following in zip(argv, [*argv[1:], ""])
        for name in names
        if argument.startswith(name)
    ]


def remove_options(argv: Sequence[str], *names: str) -> list[str]:
    """Remove the options `names` with their values, attached or separate."""
    return [
        argument
        for previous, argument in zip(["", *argv], argv)
        if not argument.startswith(names) and previous not in names
    ]


def remove_input_and_outputs(argv: Sequence[str], source: str) -> list[str]:
    """The compiler and its settings, without `-c`."""
    remaining = remove_options(argv, "-o", *DEPFILE_OPTIONS, *TARGET_OPTIONS)
    return [argument for argument in remaining if argument not in (source, "-c", *_DEPFILE_SWITCHES)]


def get_depfile(argv: Sequence[str]) -> str:
    return next(iter(parse_option(argv, *DEPFILE_OPTIONS)), "")


def get_output(argv: Sequence[str]) -> str:
    return argv[list(argv).index("-o") + 1] if "-o" in argv[:-1] else ""


def is_nvcc(argv: Sequence[str]) -> bool:
    return os.path.basename(argv[0]) == "nvcc"


def get_tuning_flags(argv: Sequence[str]) -> list[str]:
    """gcc spends a tenth of its time on torch's headers collecting garbage. Without that, the object is the same."""
    setting = "--param=ggc-min-heapsize=1500000"
    if any("clang" in argument for argument in (*argv, os.environ.get("NVCC_CCBIN", ""))):
        return []
    return [f"-Xcompiler={setting}" if is_nvcc(argv) else setting]
