"""Shows a `setup.py` the chosen GPUs in place of this machine's.

Many compile their kernels only if `torch.cuda.is_available()`, and then for the GPU that they see.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any


def patch_torch_devices(capabilities: Sequence[Sequence[int]]) -> None:
    import torch

    def get_properties(device: Any = None) -> SimpleNamespace:
        major, minor = capabilities[device if isinstance(device, int) else 0]
        return SimpleNamespace(major=major, minor=minor, name=f"NVIDIA sm_{major}{minor}")

    answers: dict[str, Callable[..., Any]] = {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "current_device": lambda: 0,
        "get_device_properties": get_properties,
        "get_device_name": lambda device=None: get_properties(device).name,
        "get_device_capability": lambda device=None: (get_properties(device).major, get_properties(device).minor),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _override_for_external_callers(answer, getattr(torch.cuda, name)))


def _override_for_external_callers(answer: Callable[..., Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    """torch's own calls get the real value, or torch would try to initialize a driver."""

    def make_function(*arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (truth if caller.partition(".")[0] == "torch" else answer)(*arguments, **options)

    return make_function
