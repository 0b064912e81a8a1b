"""Applies a recipe's `patches` to the private copy of a source."""

import os
from collections.abc import Sequence
from pathlib import Path

from provision.build.compatibility import SOURCE_SUFFIXES
from provision.fetch import git
from provision.recipe.model import Extension
from provision.utils.errors import InputError
from provision.utils.files import MIB, compute_digest, detect_encoding, read_bytes

_SIZE_LIMIT = 16 * MIB


def resolve_patch_paths(extension: Extension, recipe_path: Path) -> tuple[Path, ...]:
    return tuple((recipe_path.parent / os.path.expanduser(name)).absolute() for name in extension.patches)


def add_patch_digest(source_digest: str, paths: Sequence[Path]) -> str:
    return compute_digest([source_digest, *map(_read_patch, paths)]) if paths else source_digest


def apply_patches(paths: Sequence[Path], root: Path, *, native_only: bool = False) -> None:
    """Paths in a patch start at `root`. With `native_only`, a patch may change only C++ and CUDA files."""
    for path in paths:
        changed_files = git.apply_patch(_read_patch(path), root, path)
        if native_only and (others := [name for name in changed_files if not name.endswith(SOURCE_SUFFIXES)]):
            message = f"`{path}` changes `{others[0]}`, which an editable install reads from the checkout"
            raise InputError(message, "edit that file in the checkout, or remove `editable`")


def _read_patch(path: Path) -> bytes:
    data = read_bytes(path, _SIZE_LIMIT)
    if b"\0" in data:  # UTF-16, from PowerShell's `git diff > file`
        data = data.decode(detect_encoding(data), "replace").removeprefix("\ufeff").encode()
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"
