"""Every path in the cache.

`PROVISION_CACHE_DIR` may name a directory that holds the user's files, now or later. So provision, rattler and uv write
and delete only below one subdirectory of it, `PRIVATE_DIRECTORY`.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from provision.utils.errors import ResourceError
from provision.utils.files import is_writable

PRIVATE_DIRECTORY = "provision-cache-v1"


class CacheArea(NamedTuple):
    path: str  # relative to the cache root
    entry_pattern: str  # matches the names of the entries that provision writes in `path`
    category: str | None = None  # the row of `cache info` that counts it


CACHE_AREAS = {
    "conda": CacheArea("conda", r"\.?.+-[^-]+-[^-]+", "conda packages"),
    "repodata": CacheArea("repodata", r"[0-9a-f]{8}\..+|shards-v\d+", "conda packages"),
    "uv": CacheArea("uv", r"[a-z-]+-v\d+", "wheels"),
    "built-wheels": CacheArea("built-wheels", r"[0-9a-f]{32}", "built wheels"),
    "builds": CacheArea("builds", r".+-[0-9a-f]{12}", "work folders"),
    "packs": CacheArea("packs", "work", "work folders"),
    "git": CacheArea("sources/git", r"[0-9a-f]{24}|[0-9a-f]{40}", "sources"),
    "sdists": CacheArea("sources/sdist", r"[0-9a-f]{64}", "sources"),
    "archives": CacheArea("sources/archives", r"[0-9a-f]{32}|[0-9a-f]{64}", "sources"),
    "probes": CacheArea("probes", r"[0-9a-f]{32}", "probes"),
    "logs": CacheArea("logs", r".+-[0-9a-f]{8}\.log", "logs"),
    "seals": CacheArea("seals", r"[0-9a-f]{32}|[0-9a-f]{64}"),
    "solutions": CacheArea("solutions", r"[0-9a-f]{64}"),
    "environments": CacheArea("environments", r"[0-9a-f]{64}"),
    "downloads": CacheArea(".", r"\.fetching-\w+"),
}


def get_cache_root() -> Path:
    """The root of all caches, rattler's and uv's included."""
    if (configured := _get_configured_root()) and not get_site_cache():
        return configured
    import platformdirs

    default = platformdirs.user_cache_path("provision", appauthor=False)
    # Clusters often mount the home directory read-only.
    return default if is_writable(default) else Path(".provision", "cache").absolute()


def get_site_cache() -> Path | None:
    """The cache that `PROVISION_CACHE_DIR` names, if it is read-only."""
    root = _get_configured_root()
    return root if root and os.path.isdir(root) and not is_writable(root) else None


def _get_configured_root() -> Path | None:
    if not (configured := os.environ.get("PROVISION_CACHE_DIR")):
        return None
    directory = Path(configured).expanduser().absolute()
    root = directory if directory.name == PRIVATE_DIRECTORY else directory / PRIVATE_DIRECTORY
    if not os.path.lexists(root) and has_legacy_cache(directory):
        from provision.utils.cache_migration import import_legacy_cache

        import_legacy_cache(directory, root)
    return root


def get_cache_path(area: str) -> Path:
    return get_cache_root() / CACHE_AREAS[area].path


def get_lock_path(path: Path) -> Path:
    """The file lock that guards `path`, which is an area or an entry."""
    return path.with_name(f"{path.name}.lock")


def list_cache_entries(area: str, root: Path | None = None) -> list[Path]:
    """The entries of `area` that match its `entry_pattern`."""
    directory = (root or get_cache_root()) / CACHE_AREAS[area].path
    return [path for path in sorted(directory.glob("*")) if re.fullmatch(CACHE_AREAS[area].entry_pattern, path.name)]


def has_legacy_cache(directory: Path) -> bool:
    """Whether a release without `PRIVATE_DIRECTORY` wrote its cache directly into `directory`."""
    return any(list_cache_entries(area, directory) for area in ("seals", "repodata", "sdists", "archives"))


def require_writable_cache() -> Path:
    """Return the cache root, or raise `ResourceError` if it is not writable."""
    if not is_writable(root := get_cache_root()):
        raise ResourceError(f"the cache `{root}` is not writable", "set `PROVISION_CACHE_DIR` to a writable directory")
    return root
