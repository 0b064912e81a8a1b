"""Importing a cache that an earlier release wrote directly into `PROVISION_CACHE_DIR`."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from provision.utils.cache_paths import list_cache_entries

IMPORTED_AREAS = ("conda", "repodata", "uv", "built-wheels", "git", "sdists", "archives", "probes", "seals")


def import_legacy_cache(directory: Path, root: Path) -> None:
    """Create `root` from hard links. Nothing is moved: the user's own conda or uv may share `directory`."""
    # The rename fails if another process imported first. After any other failure the cache starts empty.
    with suppress(OSError), tempfile.TemporaryDirectory(prefix=f".{root.name}-", dir=directory) as temp_directory:
        staged_root = Path(temp_directory, root.name)
        for area in IMPORTED_AREAS:
            for entry in list_cache_entries(area, directory):
                destination = staged_root / entry.relative_to(directory)
                destination.parent.mkdir(parents=True, exist_ok=True)
                if entry.is_dir():
                    shutil.copytree(entry, destination, symlinks=True, copy_function=_link_or_copy)
                else:  # rattler rewrites these in place, which would change the original through a hard link
                    shutil.copy2(entry, destination)
        staged_root.rename(root)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
