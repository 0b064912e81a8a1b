"""Reading user files, atomic writes and file locks."""

import codecs
import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from provision.utils.errors import InputError
from provision.utils.events import Listener, Notice

MIB = 1 << 20


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a user's file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"`{path}` does not exist", "check the path") from None
    except IsADirectoryError:
        raise InputError(f"`{path}` is a directory", "name a file") from None
    if len(data) > limit:
        raise InputError(f"`{path}` is larger than the limit of {limit // MIB} MiB", "check that it is the right file")
    return data


def read_text(path: Path, limit: int) -> str:
    """The text of a user's file whose format requires UTF-8, as TOML does. A byte-order mark is allowed."""
    data = read_bytes(path, limit)
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text", "save the file as UTF-8") from None


def detect_encoding(data: bytes) -> str:
    """The Unicode encoding of `data`, to be decoded with `errors="replace"`.

    A legacy code page is never guessed: the bytes of a short file fit many, and the wrong one misreads a path.
    """
    # UTF-16 and UTF-32 have a null byte in every ASCII character.
    if b"\0" not in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf_8"
    from charset_normalizer import from_bytes

    # Without the threshold, a short text with box-drawing characters fits no encoding.
    match = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"], threshold=1).best()
    return match.encoding if match else "utf_8"


def parse_toml(text: str, path: Path, hint: str = "fix the TOML syntax there") -> dict[str, Any]:
    if sys.version_info >= (3, 15):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}", hint) from None
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply", hint) from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` unless the block raises."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def hash_file(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(value: object) -> str:
    """A stable sha256 of any record, or of plain data."""
    import msgspec

    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


@contextmanager
def acquire_file_lock(
    lock_file: Path, description: str, listener: Listener, *, with_children: bool = False
) -> Iterator[None]:
    """Hold `lock_file`. If another process holds it, emit a notice with `description` and wait."""
    import filelock

    from provision.utils.process import inherited_lock_descriptors

    descriptors: list[int] = []
    lock = filelock.FileLock(lock_file, on_acquired=descriptors.append)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        listener(Notice(text=f"waiting for another process to finish with {description}"))
        lock.acquire()
    inherited = set(descriptors if with_children else ())
    inherited_lock_descriptors.update(inherited)
    try:
        yield
    finally:
        inherited_lock_descriptors.difference_update(inherited)
        lock.release()


def find_existing_ancestor(path: Path) -> Path:
    return next(directory for directory in (path, *path.absolute().parents) if os.path.exists(directory))


def is_writable(directory: Path) -> bool:
    """Whether files can be made in `directory`, which need not exist yet."""
    existing = find_existing_ancestor(directory)
    return existing.is_dir() and os.access(existing, os.W_OK)


def remove_tree(path: str | Path, *, ignore_errors: bool = False) -> None:
    """Like `shutil.rmtree`, also for read-only files such as git's objects, which Windows refuses to delete."""

    def retry_writable(function: Callable[[str], object], name: str, error: BaseException) -> None:
        if os.name == "nt" and isinstance(error, PermissionError):
            with suppress(OSError):
                os.chmod(name, stat.S_IWRITE)
                function(name)
                return
        if not ignore_errors:
            raise error

    shutil.rmtree(path, onexc=retry_writable)
