"""What an imported file lists, in one form for all formats."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from provision.utils.errors import InputError
from provision.utils.files import MIB, detect_encoding, read_bytes

SIZE_LIMIT = MIB
ENTRY_LIMIT = 5000
DEPTH_LIMIT = 10
UNDECODABLE = "\ufffd"  # replaces the bytes of a legacy code page, which are harmless where nothing reads them


class CondaEntry(msgspec.Struct, frozen=True, kw_only=True):
    """`text` is the entry as it was written."""

    text: str
    name: str
    bounds: str = ""
    build: str = ""
    channel: str = ""


class PipEntry(msgspec.Struct, frozen=True, kw_only=True):
    """A requirement by name, or a source by `url` or `path`, whose name may be unknown."""

    text: str
    name: str | None = None
    extras: tuple[str, ...] = ()
    specifier: str = ""
    marker: str | None = None
    unless_markers: tuple[str, ...] = ()  # the entry applies only if none of these holds
    url: str | None = None
    path: Path | None = None
    editable: bool = False
    index: str | None = None
    constraint: bool = False


class IndexOption(msgspec.Struct, frozen=True, kw_only=True):
    option: str  # `--index-url`, `--extra-index-url` or `--find-links`
    url: str

    @property
    def text(self) -> str:
        return f"{self.option} {self.url}"


@dataclass
class ImportedManifest:
    """`ignored` pairs each entry that has no meaning in a recipe with the reason."""

    conda: list[CondaEntry] = field(default_factory=list)
    pip: list[PipEntry] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    indexes: list[IndexOption] = field(default_factory=list)
    ignored: list[tuple[str, str]] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    build_settings: dict[str, dict[str, object]] = field(default_factory=dict)  # name -> keys of its extension
    files_read: set[Path] = field(default_factory=set)
    entries_read: int = 0

    def read(self, path: Path) -> str:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"`{path}` is not a regular file", "name a file")
        self.files_read.add(path.resolve())
        data = read_bytes(path, SIZE_LIMIT)
        text = re.sub(r"\r\n?", "\n", data.decode(detect_encoding(data), "replace").removeprefix("\ufeff"))
        if "\0" in text:
            line_number = text.count("\n", 0, text.index("\0")) + 1
            hint = "save the whole file as UTF-8; PowerShell's `>>` appends UTF-16 to any file"
            raise InputError(f"{path}: line {line_number} is binary, or not in the encoding of the rest", hint)
        return text

    def count(self, where: str) -> None:
        self.entries_read += 1
        if self.entries_read > ENTRY_LIMIT:
            raise InputError(f"{where}: more than the limit of {ENTRY_LIMIT} entries", "list only what you use")


def reject_undecodable(value: str, where: str) -> None:
    if UNDECODABLE in value:
        raise InputError(f"{where}: `{value[:200]}` is not UTF-8 or UTF-16 text", "save the file as UTF-8")
