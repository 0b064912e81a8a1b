"""Copies of the user's files that a change to a prefix replaces or deletes."""

import filecmp
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from provision.standalone.activate import STATE_DIRECTORY
from provision.utils.events import Listener, Notice
from provision.utils.files import is_writable

_MAX_NAMED_FILES = 3


@contextmanager
def preserve_files(prefix: Path, names: Iterable[str], listener: Listener) -> Iterator[None]:
    """Back up the files `names` of `prefix`. When the block ends, keep the backups of those that it changed."""
    paths = [path for name in dict.fromkeys(names) if (path := prefix / name).is_file() and not path.is_symlink()]
    root = get_backup_root(prefix)
    directory = root / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    backups = {path: directory / path.relative_to(prefix) for path in paths}
    for path, backup in backups.items():
        backup.parent.mkdir(parents=True, exist_ok=True)
        try:
            backup.hardlink_to(path)  # installers replace files; they do not write into them
        except OSError:
            shutil.copy2(path, backup)
    try:
        yield
    finally:
        replaced = []
        for path, backup in backups.items():
            if path.is_file() and (path.samefile(backup) or filecmp.cmp(path, backup, shallow=False)):
                backup.unlink()
                with suppress(OSError):
                    for parent in (parent for parent in backup.parents if parent.is_relative_to(root)):
                        parent.rmdir()
            else:
                replaced.append(f"`{path.relative_to(prefix)}`")
        if replaced:
            extra_count = len(replaced) - _MAX_NAMED_FILES
            listing = ", ".join(replaced[:_MAX_NAMED_FILES]) + (f" and {extra_count} more" if extra_count > 0 else "")
            listener(Notice(text=f"replaced or removed your version of {listing}; a copy is in `{directory}`"))


def get_backup_root(prefix: Path) -> Path:
    """Beside the prefix, so that backups outlive it."""
    sibling = prefix.with_name(f"{prefix.name}.backup")
    return sibling if is_writable(sibling) else prefix / STATE_DIRECTORY / "backup"
