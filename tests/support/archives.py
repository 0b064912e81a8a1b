"""Builders of tiny conda packages, wheels and sdists. The same arguments give the same bytes.

In `files`, a value is text, bytes or a `Link`. A file that starts with `#!`, or an ELF file, is executable.
"""

import base64
import bz2
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from dataclasses import dataclass

# In a text file of a conda package, this becomes the prefix that it is installed in.
PREFIX = "/opt/placeholder_for_the_prefix"
UPLOADED = "2024-01-01T00:00:00Z"


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class CondaArchive:
    file: str
    record: dict
    data: bytes


@dataclass(frozen=True)
class Distribution:
    """A wheel, or an sdist, which has no `metadata` to serve beside it."""

    name: str
    file: str
    data: bytes
    metadata: bytes | None = None


def make_conda_package(name, version, files=None, *, build="0", subdir="linux-64", suffix=".conda", **fields):
    """`fields` go into its record: `depends`, `constrains`, `noarch`, `timestamp` and so on."""
    files = {f"share/{name}.txt": version} if files is None else files
    record = {"name": name, "version": version, "build": build, "build_number": 0, "subdir": subdir, "depends": []}
    record |= {"timestamp": 1704067200000} | ({"noarch": "generic"} if subdir == "noarch" else {}) | fields
    paths = {"paths_version": 1, "paths": [_make_path_entry(path, content) for path, content in files.items()]}
    info = {"info/index.json": json.dumps(record), "info/paths.json": json.dumps(paths)}
    stem = f"{name}-{version}-{build}"
    if suffix == ".conda":
        members = {
            f"pkg-{stem}.tar.zst": _make_zstd_frame(_make_tar(files)),
            f"info-{stem}.tar.zst": _make_zstd_frame(_make_tar(info)),
        }
        data = _make_zip({"metadata.json": '{"conda_pkg_format_version": 2}', **members})
    else:
        data = bz2.compress(_make_tar(info | files), 1)
    hashes = {"sha256": hashlib.sha256(data).hexdigest(), "md5": hashlib.md5(data).hexdigest(), "size": len(data)}
    return CondaArchive(stem + suffix, record | hashes, data)


def make_wheel(name, version, files=None, *, requires=(), tag="py3-none-any", scripts=None):
    """`scripts` maps a command to `module:function`."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = _format_metadata(name, version, requires)
    files = dict({f"{module}/__init__.py": f"__version__ = {version!r}\n"} if files is None else files)
    files[f"{info}/METADATA"] = metadata
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: {str(tag.endswith('-any')).lower()}\nTag: {tag}\n"
    if scripts:
        entries = "".join(f"{command} = {function}\n" for command, function in scripts.items())
        files[f"{info}/entry_points.txt"] = f"[console_scripts]\n{entries}"
    rows = [
        f"{path},sha256={_compute_record_hash(content)},{len(_encode_content(content))}\n"
        for path, content in files.items()
    ]
    files[f"{info}/RECORD"] = "".join(rows) + f"{info}/RECORD,,\n"
    return Distribution(name, f"{module}-{version}-{tag}.whl", _make_zip(files), metadata.encode())


def make_sdist(name, version, files=None, *, requires=()):
    root = f"{name.replace('-', '_')}-{version}"
    files = {"PKG-INFO": _format_metadata(name, version, requires), **(files or {})}
    data = gzip.compress(_make_tar({f"{root}/{path}": content for path, content in files.items()}), mtime=0)
    return Distribution(name, f"{root}.tar.gz", data)


def _format_metadata(name, version, requires):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
    return "".join(f"{line}\n" for line in (*lines, *(f"Requires-Dist: {require}" for require in requires)))


def _encode_content(content):
    return content.encode() if isinstance(content, str) else content


def _get_file_mode(data):
    return 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644


def _compute_record_hash(content):
    return base64.urlsafe_b64encode(hashlib.sha256(_encode_content(content)).digest()).decode().rstrip("=")


def _make_path_entry(path, content):
    if isinstance(content, Link):
        return {"_path": path, "path_type": "softlink"}
    data = _encode_content(content)
    entry = {"path_type": "hardlink", "sha256": hashlib.sha256(data).hexdigest(), "size_in_bytes": len(data)}
    placeholder = {"prefix_placeholder": PREFIX, "file_mode": "text"} if PREFIX.encode() in data else {}
    return {"_path": path, **entry, **placeholder}


def _make_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.mtime = 1704067200
            if isinstance(content, Link):
                member.type, member.linkname = tarfile.SYMTYPE, content.target
                archive.addfile(member)
            else:
                data = _encode_content(content)
                member.size, member.mode = len(data), _get_file_mode(data)
                archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = (0o100000 | _get_file_mode(_encode_content(content))) << 16
            archive.writestr(member, content)
    return buffer.getvalue()


def _make_zstd_frame(data):
    """A frame of uncompressed blocks (RFC 8878), since Python 3.11 has no zstd."""
    size = 1 << 17
    frame = [b"\x28\xb5\x2f\xfd\x00\x38"]
    for start in range(0, len(data), size):
        block = data[start : start + size]
        frame += [(len(block) << 3 | (start + size >= len(data))).to_bytes(3, "little"), block]
    return b"".join(frame)
