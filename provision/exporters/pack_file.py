"""The pack's file: an uncompressed zip of a manifest, a recipe, a lock and packages."""

import hashlib
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import msgspec

from provision.fetch.archives import get_locked_hash, list_archive_paths
from provision.lock.file import SIZE_LIMIT, parse_lock
from provision.lock.packages import CondaPackage, Sha256, Wheel, WheelFile
from provision.recipe.parse import parse_gpus, parse_recipe
from provision.utils.errors import InputError, ResourceError
from provision.utils.events import Listener, report_step
from provision.utils.files import MIB, compute_digest, replace_atomically
from provision.utils.threads import open_thread_pool

FORMAT = 1
MANIFEST, RECIPE, LOCK = "provision-pack.json", "provision.toml", "provision.lock"
_PACKAGES = "packages/"
_DAMAGED_HINT = "copy it again, or write a new one with `provision pack`"


class _Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format: int


class Manifest(_Versioned, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`built` are the extensions' wheels with their hashes. The lock has those of the other packages."""

    platform: str
    gpus: tuple[str, ...]
    built: dict[WheelFile, Sha256]


def write_pack(
    path: Path, manifest: Manifest, texts: Mapping[str, str], files: Mapping[str, Path], listener: Listener
) -> None:
    """The same contents give the same bytes. Packages are compressed already, so they are stored as they are."""
    total, written = sum(file.stat().st_size for file in files.values()), 0
    with (
        report_step(listener, f"Writing {path}", total, "bytes") as advance,
        replace_atomically(path) as temporary,
        zipfile.ZipFile(temporary, "w") as archive,
    ):
        archive.writestr(zipfile.ZipInfo(MANIFEST), msgspec.json.encode(manifest))
        for name, text in texts.items():
            archive.writestr(zipfile.ZipInfo(name), text)
        for name, file in sorted(files.items()):
            member = zipfile.ZipInfo(_PACKAGES + name)
            member.file_size = file.stat().st_size
            with file.open("rb") as source, archive.open(member, "w") as copy:
                shutil.copyfileobj(source, copy, MIB)
            advance(written := written + member.file_size, None)


def has_pack_signature(path: Path) -> bool:
    """Also true for a truncated pack."""
    with path.open("rb") as file:
        start = file.read(128)
    return start.startswith(b"PK") and MANIFEST.encode() in start


class Pack:
    """Opening validates everything except the package contents, which `unpack` validates."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise InputError(f"`{path}` {'is not a file' if path.exists() else 'does not exist'}", "check the path")
        if not (zipfile.is_zipfile(path) or has_pack_signature(path)):
            raise InputError(f"`{path}` is not a pack", "write one with `provision pack`")
        with self._open_archive() as archive:
            self._sizes = self._list_members(archive)
            self.texts = {name: archive.read(name).decode() for name in (MANIFEST, RECIPE, LOCK)}
            if (stated := msgspec.json.decode(self.texts[MANIFEST], type=_Versioned).format) > FORMAT:
                message = f"`{path}` has format {stated}, which is newer than this `provision` reads ({FORMAT})"
                raise InputError(message, "upgrade `cuda-provision`")
            self.manifest = msgspec.json.decode(self.texts[MANIFEST], type=Manifest)
        self.lock = parse_lock(self.texts[LOCK], path / LOCK)
        self.gpus = parse_gpus(self.manifest.gpus)
        locked = self.lock.platforms.get(self.manifest.platform)
        if not locked or parse_recipe(self.texts[RECIPE], path / RECIPE).compute_digest() != self.lock.recipe_digest:
            raise self._make_damage_error("its lock is not that of its recipe")
        for package in locked.conda:
            self._check_relative_path(package.site_packages or "", f"the lock's `{package.name}`")
        packages: list[CondaPackage | Wheel] = [*locked.conda, *locked.wheels]
        self._hashes = {package.file: get_locked_hash(package) for package in packages}
        self._hashes |= {file: ("sha256", sha256) for file, sha256 in self.manifest.built.items()}
        expected = {*self.texts, *(_PACKAGES + file for file in self._hashes)}
        for name in sorted(expected ^ self._sizes.keys()):
            raise self._make_damage_error(f"it lacks `{name}`" if name in expected else f"nothing in it lists `{name}`")

    @property
    def identity(self) -> str:
        return compute_digest(self.texts)[:16]

    def unpack(self, directory: Path, listener: Listener) -> dict[str, Path]:
        """Return the packages by file name, after checking their hashes and rejecting path traversal."""
        total, done = sum(self._sizes.values()), 0
        if (free := shutil.disk_usage(directory).free) < total:
            message = f"unpacking needs {total / 1e6:,.0f} MB in `{directory}`, and {free / 1e6:,.0f} MB are free"
            raise ResourceError(message, "free some space, or move the cache with `PROVISION_CACHE_DIR`")
        with report_step(listener, f"Checking {self.path}", total, "bytes") as advance, open_thread_pool(4) as workers:
            unpacking = {file: workers.submit(self._unpack_package, file, directory / file) for file in self._hashes}
            for file, work in unpacking.items():
                work.result()
                advance(done := done + self._sizes[_PACKAGES + file], None)
        return {file: directory / file for file in self._hashes}

    def _unpack_package(self, file: str, target: Path) -> None:
        algorithm, expected = self._hashes[file]
        hasher = hashlib.new(algorithm)
        with target.open("wb") as copy:
            for chunk in self._read_chunks(_PACKAGES + file):
                hasher.update(chunk)
                copy.write(chunk)
        if hasher.hexdigest() != expected:
            raise self._make_damage_error(f"`{file}` has the {algorithm} {hasher.hexdigest()}, not {expected}")
        for name in list_archive_paths(target):
            self._check_relative_path(name, f"`{file}`")

    def _read_chunks(self, name: str) -> Iterator[bytes]:
        with self._open_archive() as archive, archive.open(name) as member:
            while chunk := member.read(MIB):
                yield chunk

    def _list_members(self, archive: zipfile.ZipFile) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for member in archive.infolist():
            self._check_relative_path(name := member.filename, "it")
            if name in sizes or member.compress_type != zipfile.ZIP_STORED:
                raise self._make_damage_error(f"`{name}` is {'in it twice' if name in sizes else 'compressed'}")
            if not name.startswith(_PACKAGES) and member.file_size > SIZE_LIMIT:
                raise self._make_damage_error(f"`{name}` is larger than the limit of {SIZE_LIMIT // MIB} MiB")
            sizes[name] = member.file_size
        if MANIFEST not in sizes and has_pack_signature(
            self.path
        ):  # zipfile mistook a package's end record for the pack's
            raise self._make_damage_error("it is truncated")
        if MANIFEST not in sizes:
            raise InputError(f"`{self.path}` is not a pack: it has no `{MANIFEST}`", "write one with `provision pack`")
        return sizes

    def _check_relative_path(self, name: str, holder: str) -> None:
        path = PureWindowsPath(name)  # it handles both path separators, and drives
        if path.anchor or ".." in path.parts:
            message = f"`{self.path}` is refused: {holder} holds the path `{name}`, which leaves the prefix"
            raise InputError(message, "use only packs that you or your team wrote")

    @contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        with self.path.open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    yield archive
            # zipfile raises various errors for a corrupt file: a wrong offset fails a seek, a wrong flag requires a
            # password.
            except (zipfile.BadZipFile, EOFError, KeyError, ValueError, RuntimeError, OSError) as error:
                cut_off = "not a zip file" in str(error) or isinstance(error, EOFError)
                raise self._make_damage_error("it is truncated" if cut_off else str(error)) from None

    def _make_damage_error(self, reason: str) -> InputError:
        return InputError(f"the pack `{self.path}` is damaged: {reason}", _DAMAGED_HINT)
