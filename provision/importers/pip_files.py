"""pip's requirements format, which `environment.yml` also holds under `pip:`."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace
from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from provision.importers.manifest import (
    DEPTH_LIMIT,
    UNDECODABLE,
    ImportedManifest,
    IndexOption,
    PipEntry,
    reject_undecodable,
)
from provision.utils.errors import InputError

_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
    "-C": "--config-settings",
    "--pypi-url": "--index-url",
}
_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links")
_WITH_VALUE = (
    *_LONG_NAMES.values(),
    *("--extra-index-url", "--hash", "--trusted-host", "--no-binary", "--only-binary", "--use-feature"),
    *("--global-option", "--install-option"),
)
_ARCHIVE = r"\.(whl|zip|tar\.gz|tgz|tar\.bz2)$"


def read_requirements(
    path: Path, manifest: ImportedManifest, parents: tuple[Path, ...] = (), constraint: bool = False
) -> None:
    """`parents` are the files whose `-r` and `-c` lines led here."""
    if path.resolve() in map(Path.resolve, parents):
        raise InputError(f"`{path}` includes itself, through `{parents[-1]}`", "remove one of the `-r` lines")
    if len(parents) > DEPTH_LIMIT:
        raise InputError(f"`{path}` is included deeper than the limit of {DEPTH_LIMIT} files", "merge some of them")
    for number, line in _split_logical_lines(manifest.read(path)):
        read_line(line, f"{path}: line {number}", manifest, (*parents, path), constraint)


def read_line(
    line: str, where: str, manifest: ImportedManifest, files: tuple[Path, ...], constraint: bool = False
) -> None:
    """`files` ends with the file that holds the line."""
    manifest.count(where)
    line = re.sub(r"(^|\s)#.*", "", line).strip()
    reject_undecodable(line, where)
    requirement, *option_parts = re.split(r"(?:^|\s)(?=--?[A-Za-z])", line, maxsplit=1)
    directory = files[-1].parent
    if requirement := requirement.strip():
        manifest.pip.append(replace(parse_entry(requirement, where, directory), constraint=constraint))
    for option, value in _parse_options("".join(option_parts), where):
        if option == "--editable":
            manifest.pip.append(replace(parse_entry(value, where, directory), text=f"-e {value}", editable=True))
        elif option in _INDEX_OPTIONS:
            manifest.indexes.append(IndexOption(option=option, url=value))
        elif option in ("--requirement", "--constraint"):
            _read_included_file(option, value, where, manifest, files)
        elif option == "--hash":
            manifest.ignored.append(("--hash", "the lock holds the hashes"))
        else:
            manifest.ignored.append((f"{option} {value}".strip(), "a pip option that a recipe has no key for"))


def parse_entry(text: str, where: str, directory: Path) -> PipEntry:
    """Parse one requirement, URL or path. A path is resolved against `directory`, then the current directory."""
    location, *marker = re.split(r";\s*(?=[\w(]+\s*(?:[<>=!~]|in\b|not\b))", text, maxsplit=1)
    try:
        entry = PipEntry(text=text, marker=str(Marker(marker[0])) if marker else None)
        location = location.strip()
        if named := re.fullmatch(r"([A-Za-z0-9][\w.-]*\s*(?:\[[^\]]*\])?)\s*@\s*((?:[\w+]+:|\.|/).*)", location):
            entry, location = _parse_named_entry(entry, named[1]), named[2]
        if re.match(r"(?!file:)[\w+]+://|(git\+)?git@", location):
            egg = re.search(r"[#&]egg=([^&]+)", location)
            return replace(_parse_named_entry(entry, egg[1]) if egg and not entry.name else entry, url=location)
        if named or re.search(rf"^\.|^file:|[/\\]|{_ARCHIVE}", location):
            return _parse_path_entry(entry, location, directory)
        return _parse_named_entry(entry, location)
    except (InvalidRequirement, InvalidMarker) as error:
        reason = str(error).splitlines()[0]
        hint = "write it like `numpy==1.26.4` or `name @ git+https://example.org/name.git`"
        raise InputError(f"{where}: `{text[:200]}` is not a valid requirement: {reason}", hint) from None


def _parse_named_entry(entry: PipEntry, text: str) -> PipEntry:
    parsed = Requirement(text)
    name, extras = canonicalize_name(parsed.name), tuple(sorted(parsed.extras))
    return replace(entry, name=name, extras=extras, specifier=str(parsed.specifier))


def _parse_path_entry(entry: PipEntry, location: str, directory: Path) -> PipEntry:
    if location.startswith("file:"):
        location = unquote(urlsplit(location.replace("file://.", "file:.")).path)
    if extras := re.search(r"\[([^\]]*)\]$", location):
        location, entry = location[: extras.start()], replace(entry, extras=tuple(re.findall(r"[\w.-]+", extras[1])))
    relative = Path(location.replace("\\", "/"))
    # pip starts from the current directory, and conda runs it in the file's: take the one that holds a project.
    candidates = (directory / relative, relative)
    return replace(entry, path=next(filter(is_project, candidates), candidates[0]))


def is_project(directory: Path) -> bool:
    return any(map(Path.is_file, (directory / "setup.py", directory / "pyproject.toml")))


def _read_included_file(
    option: str, value: str, where: str, manifest: ImportedManifest, files: tuple[Path, ...]
) -> None:
    if re.match("https?://", value):
        raise InputError(f"{where}: `{value}` is not a local file", "download it, and name the copy on that line")
    path = files[-1].parent / re.sub(r"^file:(//)?", "", value).replace("\\", "/")
    if not path.exists():
        raise InputError(f"{where}: `{path}` does not exist", "correct or remove that line")
    if (
        path.resolve() in map(Path.resolve, files)
        or option == "--constraint"
        or path.resolve() not in manifest.files_read
    ):
        read_requirements(path, manifest, files, constraint=option == "--constraint")


def _parse_options(text: str, where: str) -> Iterator[tuple[str, str]]:
    try:
        argv = shlex.split(text.replace("\\", "/"))[::-1]
    except ValueError:
        raise InputError(f"{where}: a quotation mark is not closed", "close it") from None
    while argv:
        argument = argv.pop()
        if not argument.startswith("-"):
            raise InputError(
                f"{where}: `{argument}` follows an option that does not take it", "give it a line of its own"
            )
        option, _, value = argument.partition("=") if argument.startswith("--") else (argument[:2], "", argument[2:])
        option = _LONG_NAMES.get(option, option)
        if option in _WITH_VALUE and not value:
            if not argv:
                raise InputError(f"{where}: `{option}` has no value", "add it, or remove the option")
            value = argv.pop()
        while option == "--editable" and argv and not argv[-1].startswith("-"):  # `-e name @ URL`
            value += f" {argv.pop()}"
        yield option, value


def _split_logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines that are not blank or comments, joined where they end in a backslash."""
    parts: list[str] = []
    for number, line in enumerate([*text.splitlines(), ""], 1):
        comment = line.lstrip().startswith("#")
        parts.append("" if comment else line.removesuffix("\\"))
        # In Shift JIS and GBK, the second byte of a character may be that of a backslash.
        if comment or not line.endswith("\\") or line.endswith(f"{UNDECODABLE}\\"):
            if joined := "".join(parts).strip():
                yield number - len(parts) + 1, joined
            parts = []
