"""Unpacks a built wheel, and repacks it after its binaries are modified."""

import base64
import csv
import shutil
import zipfile
from pathlib import Path

from installer.records import Hash, RecordEntry

from provision.utils.files import hash_file


def unpack_wheel(wheel: Path, directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            path = Path(archive.extract(member, directory))
            if member.external_attr >> 16 & 0o100:
                path.chmod(0o755)
    return directory


def repack_wheel(directory: Path, wheel: Path) -> Path:
    (record := next(directory.glob("*.dist-info")) / "RECORD").unlink(missing_ok=True)
    files = sorted(
        (path for path in directory.rglob("*") if path.is_file()),
        key=lambda path: (record.parent in path.parents, path),
    )
    names = {path: path.relative_to(directory).as_posix() for path in (*files, record)}
    with record.open("w", encoding="utf-8", newline="") as file:
        rows = [RecordEntry(names[path], _compute_record_hash(path), path.stat().st_size) for path in files]
        csv.writer(file, lineterminator="\n").writerows(
            row.to_row() for row in (*rows, RecordEntry(names[record], None, None))
        )
    # Device code is already compressed, and further compression would slow down incremental builds.
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path, name in names.items():
            archive.write(path, name)
    return wheel


def _compute_record_hash(path: Path) -> Hash:
    return Hash("sha256", base64.urlsafe_b64encode(bytes.fromhex(hash_file(path))).decode().rstrip("="))
