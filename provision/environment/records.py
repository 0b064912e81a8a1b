"""Which files each installed package owns, by the records that rattler and uv wrote."""

import base64
import csv
import os
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name


class InstalledFile(msgspec.Struct, frozen=True, gc=False):
    """A file with its digest, if that is stable: a hexadecimal sha256, or the form in a wheel's RECORD."""

    path: str
    digest: str | None = None

    @property
    def sha256(self) -> str | None:
        algorithm, named, value = (self.digest or "").partition("=")
        if not named:
            return self.digest
        if algorithm != "sha256":
            return None
        return value if len(value) == 64 else base64.urlsafe_b64decode(f"{value}==").hex()


class _CondaPath(msgspec.Struct, gc=False):
    path: str = msgspec.field(name="_path")
    path_type: str = "hardlink"
    sha256: str | None = None
    sha256_in_prefix: str | None = None


class _CondaPaths(msgspec.Struct):
    paths: list[_CondaPath] = []


class _CondaRecord(msgspec.Struct):
    paths_data: _CondaPaths


def list_conda_files(prefix: Path, stem: str) -> list[InstalledFile] | None:
    """None if the package's record is missing or unreadable."""
    try:
        record = msgspec.json.decode((prefix / "conda-meta" / f"{stem}.json").read_bytes(), type=_CondaRecord)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    root = f"{prefix}{os.sep}"
    return [
        InstalledFile(
            root + path.path.replace("/", os.sep),
            None if path.path_type == "softlink" else path.sha256_in_prefix or path.sha256,
        )
        for path in record.paths_data.paths
        if path.path_type != "directory" and not path.path.endswith(".pyc")  # Python rewrites those
    ]


def find_distributions(site_packages: Path) -> dict[str, list[Path]]:
    """The `.dist-info` directories, by canonical name. There are several only after an install went wrong."""
    paths_by_name: dict[str, list[Path]] = {}
    for directory in sorted(site_packages.glob("*.dist-info")):
        paths_by_name.setdefault(canonicalize_name(directory.name.partition("-")[0]), []).append(directory)
    return paths_by_name


def list_wheel_files(dist_info: Path) -> list[InstalledFile] | None:
    from installer.records import InvalidRecordEntry, parse_record_file

    root = f"{dist_info.parent}{os.sep}"
    try:
        with (dist_info / "RECORD").open(encoding="utf-8", newline="") as file:
            return [
                InstalledFile(
                    os.path.normpath(root + path) if ".." in path or os.name == "nt" else root + path, digest or None
                )
                for path, digest, _ in parse_record_file(filter(str.strip, file))
                if not path.endswith((".pyc", "/"))
            ]
    except (FileNotFoundError, ValueError, InvalidRecordEntry, csv.Error):
        return None
