"""Replacing hard links to the cache with private files, so that an edit stays in its environment.

rattler and uv either link or copy a whole package, and copying a torch stack writes 8 GB. So they link, and each link
is then replaced by a clone, or by a copy unless the file is a large binary.
"""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from provision.utils.files import MIB, replace_atomically
from provision.utils.threads import open_thread_pool

if sys.platform == "linux":
    import fcntl

LARGE_BINARY_BYTES = MIB
_LARGE_DATA_BYTES = 16 * MIB  # higher, because programs write to data files, such as SQLite databases, in place
_CODE_SIGNATURES = (b"\x7fELF", b"!<arch>\n", b"MZ")  # ELF, static library, PE
_FICLONE = 0x40049409  # `fcntl` lacks it when Python was built against old kernel headers
_BATCH_SIZE = 256  # consecutive paths share a directory, whose lock two workers would contend for


def unshare_files(paths: Iterable[str], *, atomic: bool = False) -> None:
    """Keep each file's content, modification time and mode, less the umask. Skip symbolic links and missing files.

    Without `atomic`, a failure can leave a file missing or truncated, which suits only newly installed files.
    It is faster, because ext4 starts to flush a file that is renamed over another.
    """
    unique_paths = list(dict.fromkeys(paths))
    batches = (unique_paths[start : start + _BATCH_SIZE] for start in range(0, len(unique_paths), _BATCH_SIZE))
    with open_thread_pool(min(os.cpu_count() or 1, 4)) as workers:
        for future in [workers.submit(_unshare_batch, batch, atomic) for batch in batches]:
            future.result()


def _unshare_batch(paths: Sequence[str], atomic: bool) -> None:
    can_clone = True
    for path in paths:
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        if status.st_nlink == 1 or not stat.S_ISREG(status.st_mode):
            continue
        if _is_large_binary(path, status.st_size):
            _replace_with_clone(path)
        elif atomic or sys.platform != "linux":
            with replace_atomically(Path(path)) as temporary:
                shutil.copy2(path, temporary)
        else:
            can_clone = _recreate_file(path, status, can_clone)


def _is_large_binary(path: str, size: int) -> bool:
    if size < LARGE_BINARY_BYTES:
        return False
    with open(path, "rb", buffering=0) as file:
        header = file.read(8000)
    return header.startswith(_CODE_SIGNATURES) or (size >= _LARGE_DATA_BYTES and b"\0" in header)


def _replace_with_clone(path: str) -> None:
    """The hard link stays if the file system cannot clone."""
    with (
        suppress(OSError),
        replace_atomically(Path(path)) as temporary,
        open(path, "rb") as source,
        temporary.open("wb") as target,
    ):
        if not _clone_content(source.fileno(), target.fileno()):
            raise OSError(errno.EOPNOTSUPP, "cannot clone")  # so that `path` is not replaced
        shutil.copystat(path, temporary)


def _recreate_file(path: str, status: os.stat_result, can_clone: bool) -> bool:
    """Return whether it was cloned. Each system call counts: a torch stack has 27,000 small files."""
    source = os.open(path, os.O_RDONLY)
    try:
        os.unlink(path)
        target = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(status.st_mode))
        try:
            can_clone = can_clone and _clone_content(source, target)
            if not can_clone:
                remaining_bytes = status.st_size
                while remaining_bytes and (sent_bytes := os.sendfile(target, source, None, remaining_bytes)):
                    remaining_bytes -= sent_bytes
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))  # a `.pyc` records its source's time
        finally:
            os.close(target)
    finally:
        os.close(source)
    return can_clone


def _clone_content(source: int, target: int) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.ioctl(target, _FICLONE, source)
            return True
    return False
