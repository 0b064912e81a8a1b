"""The probes: small programs that exercise the features on which real builds fail."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from provision.compat.packages import load_package_rules
from provision.compat.stack import Stack

SOURCE_DIRECTORY = Path(__file__).with_name("sources")


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """A program; or, with a `script` that loads and checks it, a Python module."""

    name: str
    source: Path
    link: tuple[str, ...] = ()
    script: Path | None = None


# The slowest to compile come first.
TORCH_PROBES = (
    Probe(
        name="torch op",
        source=SOURCE_DIRECTORY / "torch_op.cu",
        link=("c10", "c10_cuda", "torch_cpu"),
        script=SOURCE_DIRECTORY / "torch_op_check.py",
    ),
    Probe(name="pybind11", source=SOURCE_DIRECTORY / "pybind11.cu", script=SOURCE_DIRECTORY / "pybind11_check.py"),
)
TOOLKIT_PROBES = tuple(
    Probe(name=name, source=SOURCE_DIRECTORY / f"{name.lower().replace(' ', '_')}.cu")
    for name in ("kernel", "Thrust", "CUB", "cooperative groups", "fp16")
)


def select_probes(stack: Stack, libraries: Iterable[str] = ()) -> tuple[Probe, ...]:
    nvml = "nvml" if stack.os == "windows" else "nvidia-ml"
    linked = (
        Probe(
            name=name,
            source=SOURCE_DIRECTORY / f"{name}.cpp",
            link=(nvml,) if name == "nvml" else load_package_rules().library[name].link,
        )
        for name in libraries
    )
    return (*TOOLKIT_PROBES, *linked, *(TORCH_PROBES if stack.torch else ()))
