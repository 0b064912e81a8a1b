"""What differs between two locks."""

import msgspec

from provision.lock.model import Lock


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """`before` is None for a package that was added, and `after` for one that was removed."""

    platform: str
    name: str
    before: str | None
    after: str | None


def diff_locks(old: Lock | None, new: Lock) -> tuple[Change, ...]:
    changes = []
    for platform in sorted({*(old.platforms if old else ()), *new.platforms}):
        before, after = _collect_pins(old, platform), _collect_pins(new, platform)
        for key in sorted(before.keys() | after.keys()):
            was, current = before.get(key), after.get(key)
            if was == current:
                continue
            if was and current:  # name the version if that differs, else the file, else the hash
                shown = next(pair for pair in zip(was, current, strict=True) if pair[0] != pair[1])
                changes.append(Change(platform=platform, name=key[0], before=shown[0], after=shown[1]))
            else:
                changes.append(
                    Change(platform=platform, name=key[0], before=was and was[0], after=current and current[0])
                )
    return tuple(changes)


def _collect_pins(lock: Lock | None, platform: str) -> dict[tuple[str, str], tuple[str, str, str]]:
    if not lock or not (locked := lock.platforms.get(platform)):
        return {}
    pins = {
        (package.name, "conda"): (
            package.version,
            f"{package.channel}::{package.file}",
            package.sha256 or package.md5 or "",
        )
        for package in locked.conda
    }
    for extension in lock.extensions.get(platform, ()):
        source = (
            f"{extension.sdist.index}::{extension.sdist.file}" if extension.sdist else (extension.commit or "path")[:12]
        )
        pins[extension.name, "source"] = (
            extension.version or source,
            source,
            extension.sdist.sha256 if extension.sdist else "",
        )
    return pins | {
        (wheel.name, "wheel"): (wheel.version, f"{wheel.index}::{wheel.file}", wheel.sha256) for wheel in locked.wheels
    }
