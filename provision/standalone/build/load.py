"""Imports a built package, loads its binaries, and emits the results."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import site
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def handle_request(settings: dict[str, Any], emit_record: Callable[[str, object], None]) -> None:
    sys.path.insert(0, settings["directory"])
    site.addsitedir(settings["directory"])
    if settings["torch_first"]:  # as users must: it loads the libraries that extensions link to
        importlib.import_module("torch")
    binaries = {path: _load_in_subprocess(path, needed) for path, needed in settings["binaries"].items()}
    import_errors = {}
    for name in settings["modules"]:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            import_errors[name] = f"{type(error).__name__}: {error}"
    for path, needed in settings["binaries"].items():
        with suppress(OSError):  # the package may know how to load one that does not load alone
            binaries[path] = _load_library(path, needed, os.RTLD_NOLOAD)
    emit_record("import_errors", import_errors)
    emit_record("binaries", binaries)
    sys.stderr.flush()
    os._exit(0)  # finalizing torch is slow, and checks nothing


def _load_in_subprocess(path: str, needed: Sequence[str]) -> Any:
    """In a child, since two binaries that register the same operators cannot share a process."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            result = _load_library(path, needed, os.RTLD_NOW)
        except OSError as error:
            result = {"error": str(error)}
        os.write(writing, json.dumps(result).encode())
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return json.loads(answer) if answer else {"error": f"{path}: loading it ends the process"}


def _load_library(path: str, needed: Sequence[str], mode: int) -> dict[str, Any]:
    ctypes.CDLL(path, mode)
    return {"libraries": {name: _locate_library(name) for name in needed}}


def _locate_library(library: str) -> str:
    link_map = ctypes.POINTER(_LinkMap)()
    handle = ctypes.c_void_p(ctypes.CDLL(library, os.RTLD_NOLOAD)._handle)
    ctypes.CDLL("libdl.so.2").dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return os.fsdecode(link_map.contents.name)
