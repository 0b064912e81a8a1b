"""The files of an environment that come from no package: the toolkit view and the activation."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from provision.environment.records import InstalledFile
from provision.standalone.activate import STATE_DIRECTORY
from provision.utils.files import write_atomically

_MANIFEST_FILE = "own-files.json"


def write_generated_files(prefix: Path, expected_files: Mapping[Path, Path | str]) -> None:
    """Synchronize the generated files with `expected_files`: a Path value is a link target, a string is content."""
    before, listing = _read_manifest(prefix) or {}, {}
    if added := {os.path.relpath(path, prefix) for path in expected_files} - before.keys():  # first, in case of a kill
        write_atomically(
            prefix / STATE_DIRECTORY / _MANIFEST_FILE, msgspec.json.encode(dict.fromkeys(added, "") | before)
        )
    for directory in {path.parent for path in expected_files}:
        directory.mkdir(parents=True, exist_ok=True)
    for path, content in expected_files.items():
        if isinstance(content, str):
            listing[os.path.relpath(path, prefix)] = f"sha256:{hashlib.sha256(content.encode()).hexdigest()}"
            if not path.is_file() or path.read_bytes() != content.encode():
                path.unlink(missing_ok=True)
                path.write_bytes(content.encode())
        else:
            listing[os.path.relpath(path, prefix)] = target = os.path.relpath(content, path.parent)
            if _read_link(path) != target:
                path.unlink(missing_ok=True)
                path.symlink_to(target)
    for name in before.keys() - listing.keys():
        (prefix / name).unlink(missing_ok=True)
    write_atomically(prefix / STATE_DIRECTORY / _MANIFEST_FILE, msgspec.json.encode(listing, order="sorted"))


def list_generated_files(prefix: Path) -> list[InstalledFile] | None:
    if (listing := _read_manifest(prefix)) is None:
        return None
    return [
        InstalledFile(os.path.join(prefix, name), value.partition("sha256:")[2] or None)
        for name, value in listing.items()
    ]


def find_modified_links(prefix: Path) -> list[str]:
    links = ((prefix / name, value) for name, value in (_read_manifest(prefix) or {}).items())
    return [str(path) for path, value in links if not value.startswith("sha256:") and _read_link(path) != value]


def _read_link(path: Path) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def _read_manifest(prefix: Path) -> dict[str, str] | None:
    try:
        return msgspec.json.decode((prefix / STATE_DIRECTORY / _MANIFEST_FILE).read_bytes(), type=dict[str, str])
    except (FileNotFoundError, msgspec.DecodeError):
        return None
