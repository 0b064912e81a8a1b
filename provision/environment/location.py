"""Validates and allocates prefix paths."""

import os
import re
from contextlib import suppress
from pathlib import Path

from provision.environment.model import resolve_prefix
from provision.environment.prefix import is_managed_prefix
from provision.standalone.activate import LINK_FILE, STATE_DIRECTORY, is_copied_link
from provision.utils.errors import InputError, ResourceError
from provision.utils.files import is_writable, write_atomically

# conda packages reserve 255 bytes for the prefix; on Windows torch's longest path, 167 characters below
# site-packages, must stay within 259.
MAX_PREFIX_LENGTH = 73 if os.name == "nt" else 200
# nvcc, conda's compilers and build scripts pass the prefix to a shell unquoted.
_UNSAFE = r'[\x00-\x1f"%!^&;,$`]' if os.name == "nt" else r"\s|[^\w./@+~\x80-\ud7ff\ue000-\U0010ffff-]"


def check_prefix(prefix: Path) -> None:
    """Raise an error for a path that cannot be a prefix, before anything is modified."""
    prefix_hint = "choose another path with `--prefix`"
    if unsafe := re.search(_UNSAFE, str(prefix)):
        character_description = "a space" if unsafe[0] == " " else f"the character {unsafe[0]!r}"
        raise InputError(
            f"the prefix `{prefix}` holds {character_description}, which breaks nvcc and build scripts", prefix_hint
        )
    if os.name == "nt" and str(prefix).encode("mbcs", "replace").decode("mbcs") != str(prefix):
        raise InputError(f"ptxas cannot open files in `{prefix}`, which is outside the ANSI code page", prefix_hint)
    if len(str(prefix) if os.name == "nt" else os.fsencode(prefix)) > MAX_PREFIX_LENGTH:
        raise InputError(f"the prefix `{prefix}` is longer than the limit of {MAX_PREFIX_LENGTH} bytes", prefix_hint)
    if prefix.exists() and not prefix.is_dir():
        raise InputError(f"the prefix `{prefix}` is a file", prefix_hint)
    if (
        prefix.exists()
        and (names := sorted(set(os.listdir(prefix)) - {STATE_DIRECTORY}))
        and not is_managed_prefix(prefix)
    ):
        raise InputError(f"`{prefix}` holds files that `provision` did not create, such as `{names[0]}`", prefix_hint)
    if not is_writable(prefix):
        raise ResourceError(f"the prefix `{prefix}` is not writable", prefix_hint)


def allocate_prefix(path: str | Path) -> Path:
    """Return the real prefix for `path`. Below a directory that nvcc cannot use, `path` becomes a link to one."""
    link = Path(os.path.abspath(os.path.expanduser(path)))
    link = Path(os.path.realpath(link.parent), link.name)
    is_orphaned = link.is_symlink() and not link.exists() and _get_data_directory() in link.readlink().parents
    if is_orphaned or is_copied_link(str(link)):
        link.unlink()
    if os.name != "nt" and not os.path.lexists(link) and re.search(_UNSAFE, str(link.parent)):
        prefix = _get_data_directory() / os.urandom(8).hex()
        check_prefix(prefix)
        write_atomically(prefix / STATE_DIRECTORY / LINK_FILE, os.fsencode(link))
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # another process was first
            link.symlink_to(prefix)
    link_file = link / STATE_DIRECTORY / LINK_FILE
    if link.is_symlink() and link_file.exists() and not os.path.exists(link_file.read_bytes()):  # the project has moved
        write_atomically(link_file, os.fsencode(link))
    return resolve_prefix(link)


def _get_data_directory() -> Path:
    import platformdirs

    return Path(os.path.realpath(platformdirs.user_data_path("provision", appauthor=False) / "environments"))
