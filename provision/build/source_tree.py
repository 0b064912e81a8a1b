"""Source trees: their input files, their digest, and the private copy that a build may modify."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import msgspec

from provision.fetch import git
from provision.utils.errors import InputError, RefusedError
from provision.utils.files import MIB, compute_digest, hash_file

IGNORED_FILE_LIMIT = 1000  # a larger ignored directory is linked, not copied
FILE_LIMIT = 200_000
SIZE_LIMIT = 4096 * MIB
LARGE_FILE_SIZE = 32 * MIB  # data or weights: linked, and identified by size and modification time
SOURCE_SUFFIXES = (".py", ".pyx", ".pxd", ".c", ".cc", ".cpp", ".cxx", ".cu", ".h", ".hpp", ".cuh", ".inl", ".inc")
_ANCESTOR_NAME = "_src"
_EXCLUDED_DIRECTORIES = {
    ".git",
    ".hg",
    ".svn",
    ".provision",
    "__pycache__",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
}
_OUTPUT_DIRECTORIES = ("build", "dist", ".eggs", "wheelhouse")
# A library that is no Python module may be one that the project ships.
_EXCLUDED_FILE = re.compile(r".*\.(whl|pyc|pyd|cpython-.*|abi3\.so)|(?!lib).*\.so|provision\.(toml|lock)|\.git")
_NON_SOURCE_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt")


class SourceTree(msgspec.Struct, frozen=True, kw_only=True):
    """`root` is a whole repository where there is one, since a project may use files above its own directory."""

    root: Path
    project: Path
    files: dict[str, str]  # path in `root` -> digest, or `link:` and the target
    history: str | None
    is_checkout: bool = False

    def compute_digest(self) -> str:
        return compute_digest(
            [ascii(sorted(self.files.items())), self.project.relative_to(self.root).as_posix(), self.history]
        )


def read_tree(project: Path) -> SourceTree:
    """The checkout that contains `project`, without build outputs and tool state."""
    project = project.resolve()
    root = git.find_repository_root(project) or project
    paths = list(islice(_list_files(root, root), FILE_LIMIT + 1))
    copied = sum(size for path in paths if (size := path.stat().st_size) <= LARGE_FILE_SIZE)
    if len(paths) > FILE_LIMIT or copied > SIZE_LIMIT:
        limit = f"{FILE_LIMIT:,} files" if len(paths) > FILE_LIMIT else f"{SIZE_LIMIT // MIB} MiB of small files"
        hint = "list its data directories in `.gitignore`, or move them out"
        raise InputError(f"`{root}` holds more than the limit of {limit}", hint)
    tree = _make_tree(project, root, paths)
    return msgspec.structs.replace(tree, is_checkout=True)


def list_source_files(project: Path) -> Iterator[Path]:
    """The files below `project` that `read_tree` would hash."""
    root = git.find_repository_root(project := project.resolve()) or project
    return (path for path in islice(_list_files(root, root), FILE_LIMIT) if path.is_relative_to(project))


def read_published_tree(project: Path, root: Path) -> SourceTree:
    """A published source. Every file is an input: an sdist's `.egg-info` selects the packaged data files."""
    root, paths = root.resolve(), []
    for directory, directories, names in os.walk(root):
        directories[:] = [name for name in directories if name != ".git"]
        entries = (Path(directory, name) for name in (*directories, *names) if name != ".git")
        paths += [path for path in entries if path.is_file() or (path.is_symlink() and path.is_dir())]
    return _make_tree(project.resolve(), root, paths)


def sync_tree(tree: SourceTree, directory: Path) -> Path:
    """Make a copy of `tree` in `directory`, touching only what differs, and return the project's path in it."""
    copy, hashed_names = get_copy_root(tree, directory), tree.files.keys()
    if tree.is_checkout:
        _link_siblings(tree.root, copy)
        tree = msgspec.structs.replace(tree, files=_list_ignored_files(tree) | tree.files)
    present = set()
    # CMake tracks staleness in its own directories. Any other stale output could be packaged into the wheel.
    cmakes = set(find_cmake_directories(copy))
    for parent, subdirectories, names in os.walk(copy, topdown=False):
        if not cmakes.isdisjoint((Path(parent), *Path(parent).parents)):
            continue
        for path in (Path(parent, name) for name in (*names, *subdirectories)):
            name = path.relative_to(copy).as_posix()
            if path.is_symlink() or path.is_file():
                if not path.is_symlink() and tree.files.get(name) == _hash_content(path):
                    present.add(name)
                else:
                    path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()
    for name in tree.files.keys() - present:
        (target := copy / name).parent.mkdir(parents=True, exist_ok=True)
        if tree.files[name].startswith("link:"):
            linked = tree.files[name].split(":", 2)[2]
            target.symlink_to(copy / linked if linked else tree.root / name)
        else:
            shutil.copyfile(tree.root / name, target)  # with a new modification time, which ninja compares
            target.chmod(0o755 if tree.files[name].endswith("x") else 0o644)
            if name in hashed_names and _hash_content(target) != tree.files[name]:
                raise RefusedError(f"`{tree.root / name}` changed while it was being read", "try again")
    if tree.history:
        git.share_history(tree.root, copy, directory.with_name("git"))
    return copy / tree.project.relative_to(tree.root)


def find_cmake_directories(work_directory: Path) -> list[Path]:
    """The out-of-source CMake build directories, which are reused by the next build."""
    roots = (Path(directory) for directory, _, names in os.walk(work_directory) if "CMakeCache.txt" in names)
    return [root for root in roots if not (root / "CMakeLists.txt").exists()]


def map_to_checkout(path: Path, tree: SourceTree, directory: Path) -> Path | None:
    """Map `path` in the copy that `sync_tree` made in `directory` to the path in the checkout."""
    copy = get_copy_root(tree, directory)
    if path.is_relative_to(directory):
        return Path(os.path.normpath(tree.root / os.path.relpath(path, copy)))
    return None


def is_build_input(path: Path, root: Path) -> bool:
    """Whether `path` is neither a build output nor tool state, nor inside such a directory below `root`."""
    directories = (parent for parent in path.parents if root in parent.parents)
    return not _EXCLUDED_FILE.fullmatch(path.name) and all(map(_is_source, (path, *directories)))


def get_copy_root(tree: SourceTree, directory: Path) -> Path:
    """A checkout's copy is as deep as the checkout, under names that no compiler has to quote."""
    return directory.joinpath(*[_ANCESTOR_NAME] * len(tree.root.parents)) if tree.is_checkout else directory


def _link_siblings(root: Path, copy: Path) -> None:
    """Make relative paths that leave the checkout, such as `../common`, resolve from `copy` too."""
    for parent, copy_parent in zip(root.parents, copy.parents, strict=False):
        copy_parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # an ancestor may be unreadable, and Windows may not allow links
            names = set(os.listdir(parent)) - _EXCLUDED_DIRECTORIES
            for name in names - set(os.listdir(copy_parent)):
                (copy_parent / name).symlink_to(parent / name)


def _list_ignored_files(tree: SourceTree) -> dict[str, str]:
    """What git ignores. A build sees these files as pip's would, but they are inputs only if it reads them."""
    files = {}
    repositories = {tree.root, *(path.parent for path in _list_nested_repositories(tree))}
    for repository in filter(_is_repository, repositories):
        for path in (repository / name for name in git.list_ignored_paths(repository)):
            if not path.exists() or not is_build_input(path, tree.root):
                continue
            name = path.relative_to(tree.root).as_posix()
            is_directory = path.is_dir() and not path.is_symlink()
            members = list(islice(_list_files(path, tree.root), IGNORED_FILE_LIMIT + 1)) if is_directory else [path]
            if len(members) > IGNORED_FILE_LIMIT and not any(other.startswith(f"{name}/") for other in tree.files):
                files[name] = "link::"
                continue
            is_linked = len(members) > IGNORED_FILE_LIMIT
            for member in islice(_list_files(path, tree.root), FILE_LIMIT) if is_linked else members:
                with suppress(OSError):  # a running program may delete its files
                    state = "link::" if is_linked else _compute_fingerprint(member, tree.root)
                    files[member.relative_to(tree.root).as_posix()] = state
    return files


def _list_nested_repositories(tree: SourceTree) -> list[Path]:
    directories = {parent for name in tree.files for parent in Path(name).parents}
    return [marker for directory in directories if (marker := tree.root / directory / ".git").exists()]


def find_inplace_modules(project: Path) -> Iterator[Path]:
    """The compiled modules that editable installs have left in a checkout."""
    for directory, directories, names in os.walk(project):
        directories[:] = [name for name in directories if _is_source(Path(directory, name))]
        yield from (Path(directory, name) for name in names if name.endswith((".so", ".pyd")))


def _make_tree(project: Path, root: Path, paths: Iterable[Path]) -> SourceTree:
    files = {path.relative_to(root).as_posix(): _compute_fingerprint(path, root) for path in paths}
    return SourceTree(
        root=root, project=project, files=files, history=git.describe_head(root) if _is_repository(root) else None
    )


def _list_files(directory: Path, root: Path) -> Iterator[Path]:
    if _is_repository(directory):
        listed = git.list_working_files(directory, [f"*{suffix}" for suffix in SOURCE_SUFFIXES])
        is_source = cache(lambda parent: parent == directory or (is_source(parent.parent) and _is_source(parent)))
        paths = [path for name in listed if is_source((path := directory / name).parent)]
    else:
        paths = sorted(directory.iterdir())
    for path in paths:
        if path.is_file():
            if not _EXCLUDED_FILE.fullmatch(path.name):
                yield path
        elif path.is_dir() and _is_source(path):
            is_package_external = not path.resolve().is_relative_to(root) and (path / "__init__.py").exists()
            yield from [path] if path.is_symlink() and not is_package_external else _list_files(path, root)


def _is_repository(directory: Path) -> bool:
    return (directory / ".git").exists() and git.find_repository_root(directory) == directory


def _is_source(directory: Path) -> bool:
    if directory.name in _EXCLUDED_DIRECTORIES or directory.suffix == ".egg-info":
        return False
    is_beside_project = any(os.path.exists(directory.parent / name) for name in ("setup.py", "pyproject.toml"))
    if directory.name in _OUTPUT_DIRECTORIES and is_beside_project and not (directory / "__init__.py").exists():
        return False
    return not any(os.path.exists(directory / mark) for mark in _NON_SOURCE_MARKERS)


def _compute_fingerprint(path: Path, root: Path) -> str:
    if path.is_dir():
        target = path.resolve()
        return f"link::{target.relative_to(root).as_posix()}" if target.is_relative_to(root) else "link::"
    status = path.stat()
    return f"link:{status.st_size}-{status.st_mtime_ns}:" if status.st_size > LARGE_FILE_SIZE else _hash_content(path)


def _hash_content(path: Path) -> str:
    return hash_file(path) + ("x" if path.stat().st_mode & 0o100 else "")
