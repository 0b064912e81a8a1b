"""What a compiled module links to, and the GPU code that it holds.

An environment has hundreds of binaries and perhaps no `cuobjdump`, so this reads the few headers that it needs itself.
"""

import mmap
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from provision.utils.architectures import can_run_on, parse_architecture, parse_capability

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<I20xQQ")  # name, offset, size
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
_CUBIN_HEADER = struct.Struct("<8xB9xH28xI")  # ABI version, machine, flags
_CUDA_MACHINE = 190
_FATBIN = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
_FATBIN_MAGIC = 0xBA55ED50
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, size, architecture, flags
_PTX, _MACHINE_CODE = 1, 2
_SUFFIX_FLAGS = {0x100000: "a", 0x200000: "f"}  # `sm_90a`, `sm_100f`
_TORCH_LIBRARY = re.compile(r"lib(torch|c10)(_\w+)?\.so")


class DeviceCode(msgspec.Struct, frozen=True, kw_only=True, order=True):
    architecture: str
    is_ptx: bool = False

    def can_run_on(self, gpu: str) -> bool:
        """The driver compiles PTX for any later GPU."""
        if self.is_ptx and self.architecture[-1].isdigit():
            return parse_capability(self.architecture) <= parse_capability(gpu)
        return can_run_on(self.architecture, gpu)

    def __str__(self) -> str:
        return self.architecture + "+PTX" * self.is_ptx


class Binary(msgspec.Struct, frozen=True, kw_only=True):
    path: Path
    needed: tuple[str, ...]
    run_path: tuple[str, ...]
    is_dynamic: bool
    is_library: bool
    codes: frozenset[DeviceCode]

    @property
    def uses_torch(self) -> bool:
        return any(map(_TORCH_LIBRARY.fullmatch, self.needed))


def read_binary(path: Path) -> Binary | None:
    """None for a file that is not a 64-bit ELF file."""
    with (
        suppress(OSError, ValueError, IndexError, OverflowError, struct.error),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:6] == _ELF_64_LITTLE_ENDIAN:
            sections = _read_sections(data)
            (strings, _), (start, size) = sections.get(".dynstr", (0, 0)), sections.get(".dynamic", (0, 0))
            tags = list(struct.iter_unpack("<qQ", data[start : start + size]))
            run_paths = (_read_string(data, strings + value) for tag, value in tags if tag in (_RPATH, _RUNPATH))
            return Binary(
                path=path,
                needed=tuple(_read_string(data, strings + value) for tag, value in tags if tag == _NEEDED),
                run_path=tuple(filter(None, ":".join(run_paths).split(":"))),
                is_dynamic=bool(tags),
                is_library=".interp" not in sections,
                codes=frozenset(_read_device_codes(data, *sections.get(".nv_fatbin", (0, 0)))),
            )
    return None


def find_binaries(paths: Iterable[Path]) -> list[Binary]:
    """The dynamically linked ELF files among `paths`."""
    return [binary for binary in map(read_binary, sorted(paths)) if binary and binary.is_dynamic]


def read_device_codes(path: Path) -> frozenset[DeviceCode]:
    """The GPU code in an ELF file, a cubin, or any other container of fat binaries, such as an archive or a DLL."""
    with (
        suppress(ValueError, struct.error),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:6] != _ELF_64_LITTLE_ENDIAN:
            return frozenset(_read_device_codes(data, 0, len(data)))
        abi_version, machine, flags = _CUBIN_HEADER.unpack_from(data)
        if machine == _CUDA_MACHINE and (name := parse_architecture(str((flags >> 8 * (abi_version >= 8)) & 0xFF))):
            return frozenset([DeviceCode(architecture=name)])
    return binary.codes if (binary := read_binary(path)) else frozenset()


def format_device_codes(codes: "frozenset[DeviceCode] | set[DeviceCode]") -> str:
    return ", ".join(map(str, sorted(codes, key=lambda code: (parse_capability(code.architecture), code))))


def _read_sections(data: mmap.mmap) -> dict[str, tuple[int, int]]:
    table, step, count, names_index = struct.unpack_from("<40xQ10xHHH", data)
    rows = [_SECTION.unpack_from(data, table + index * step) for index in range(count)]
    return {_read_string(data, rows[names_index][1] + name): (offset, size) for name, offset, size in rows}


def _read_string(data: mmap.mmap, start: int) -> str:
    return os.fsdecode(data[start : data.find(b"\0", start)])


def _read_device_codes(data: mmap.mmap, position: int, size: int) -> Iterator[DeviceCode]:
    end = position + size
    while position + _FATBIN.size <= end:
        magic, header, length = _FATBIN.unpack_from(data, position)
        if magic != _FATBIN_MAGIC or not header:
            position = data.find(struct.pack("<I", _FATBIN_MAGIC), position + 1, end)  # past the linker's padding
            if position < 0:
                return
            continue
        entry, position = position + header, position + header + length
        while entry + _ENTRY.size <= min(position, end):
            kind, header, length, number, flags = _ENTRY.unpack_from(data, entry)
            name = parse_architecture(f"{number}{_SUFFIX_FLAGS.get(flags & sum(_SUFFIX_FLAGS), '')}")
            if name and kind in (_PTX, _MACHINE_CODE):
                yield DeviceCode(architecture=name, is_ptx=kind == _PTX)
            entry += max(header + length, _ENTRY.size)
