"""Stands in for torch, with what `doctor` asks of it. Its libraries are real, if tiny."""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

__version__ = os.environ.get("TORCH", "2.9.1+cu128")
_variant = __version__.partition("+cu")[2]
version = SimpleNamespace(cuda=f"{_variant[:-1]}.{_variant[-1]}" if _variant else None)
_C = SimpleNamespace(_cuda_getArchFlags=lambda: os.environ.get("TORCH_CODES", "sm_80 sm_90") if _variant else None)
backends = SimpleNamespace(cudnn=SimpleNamespace(version=lambda: 91002))
cuda = SimpleNamespace(init=lambda: None, device_count=lambda: 1)

ctypes.CDLL(str(Path(__file__).with_name("lib") / "libc10.so"), os.RTLD_GLOBAL | os.RTLD_NOW)
if os.environ.get("TORCH_CRASHES"):
    os.abort()


def compiled_with_cxx11_abi():
    return True


class ones:
    def __init__(self, rows, columns, device):
        self.size = rows

    def __matmul__(self, other):
        return SimpleNamespace(tolist=lambda: [[self.size] * self.size] * self.size)
