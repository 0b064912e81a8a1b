"""What `export` and `pack` share: selecting a platform, and checking the output path."""

from collections.abc import Callable
from pathlib import Path

from provision.host.machine import detect_platform
from provision.lock.model import Lock
from provision.utils.errors import InputError, suggest_name


def select_platform(lock: Lock, requested_platform: str | None) -> str:
    """Return `requested_platform`, else the only platform of `lock`, else this machine's platform."""
    platform = requested_platform or (detect_platform() if len(lock.platforms) > 1 else next(iter(lock.platforms)))
    if platform not in lock.platforms:
        hint = (
            suggest_name(requested_platform, list(lock.platforms))
            if requested_platform
            else "choose one with `--platform`"
        )
        raise InputError(f"the lock is for {', '.join(lock.platforms)}, not for `{platform}`", hint)
    return platform


def check_output(path: Path, command: str, is_generated: Callable[[Path], bool]) -> None:
    """Refuse to overwrite a file that `command` did not generate."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_generated(path))):
        hint = "choose another path with `-o`" + (", or delete it first" if path.is_file() else "")
        raise InputError(f"`{path}` exists, and `provision {command}` did not write it, or it was edited since", hint)
