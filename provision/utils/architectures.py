"""GPU architectures, written as compute capabilities: `8.6`, `9.0a`."""

import re
from collections.abc import Iterable


def parse_architecture(text: str) -> str | None:
    """`8.6`, `sm_86`, `compute_86` and `86` are all `8.6`. None for anything else."""
    match = re.fullmatch(r"(?:sm_?|compute_)?([1-9][0-9]?)\.?([0-9])([af]?)", text.strip().lower())
    return f"{match[1]}.{match[2]}{match[3]}" if match else None


def parse_capability(architecture: str) -> tuple[int, int]:
    major, minor = architecture.rstrip("af").split(".")
    return int(major), int(minor)


def format_sm_number(architecture: str) -> str:
    """`9.0a` is `90a`, as nvcc and CMake write it."""
    return architecture.replace(".", "")


def sort_architectures(architectures: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(architectures), key=lambda name: (parse_capability(name), name)))


def can_run_on(code: str, gpu: str) -> bool:
    """Machine code runs on later GPUs of its own major version; `a` code only on its own."""
    built, device = parse_capability(code), parse_capability(gpu)
    return built == device if code.endswith("a") else built[0] == device[0] and built[1] <= device[1]


def include_gpus(architectures: tuple[str, ...], gpus: Iterable[str]) -> tuple[str, ...]:
    """`architectures`, extended by each of `gpus` that none of their code runs on."""
    return sort_architectures(
        [*architectures, *(gpu for gpu in gpus if not any(can_run_on(code, gpu) for code in architectures))]
    )
