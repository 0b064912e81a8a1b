"""Wheels that come from no index: from URLs, files, `find-links` pages and directories."""

import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from email.parser import BytesHeaderParser
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import msgspec
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from provision.compat.binary_packages import parse_local_version
from provision.compat.properties import get_cxx11_abi
from provision.compat.stack import Stack
from provision.lock.packages import LINKS, Wheel
from provision.pypi.download import download_file
from provision.pypi.indexes import Indexes
from provision.pypi.solve import rank_tags
from provision.utils.cache_paths import get_cache_path
from provision.utils.errors import InputError, ResourceError
from provision.utils.events import Listener, report_step
from provision.utils.files import acquire_file_lock, hash_file
from provision.utils.network import expand_url, split_login


class Link(msgspec.Struct, frozen=True, kw_only=True):
    """`origin` is the URL that the recipe gives, whose login also applies to `url` on the same server."""

    url: str
    origin: str
    file: str
    name: str
    version: Version
    sha256: str | None = None


class _AnchorParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")) and "data-yanked" not in dict(attrs):
            self.targets.append(target)


def resolve_location(location: str, directory: Path) -> str:
    """The URL of `location`, which is a URL or a path relative to `directory`."""
    if re.match(r"(https?|file)://", location):
        return expand_url(location, "a wheel's URL")
    return (directory / os.path.expanduser(location)).resolve().as_uri()


def parse_link(url: str, origin: str) -> Link | None:
    url, fragment = urldefrag(split_login(url)[0])
    file = unquote(urlsplit(url).path).rpartition("/")[2]
    try:
        name, version, _, _ = parse_wheel_filename(file)
    except InvalidWheelFilename:
        return None
    sha256 = fragment.removeprefix("sha256=") if re.fullmatch("sha256=[0-9a-f]{64}", fragment) else None
    is_safe = re.fullmatch(r"[\w.+!-]+", file, re.ASCII) and (origin.startswith("file:") or url.startswith("http"))
    return Link(url=url, origin=origin, file=file, name=name, version=version, sha256=sha256) if is_safe else None


def list_links(url: str, indexes: Indexes, *, offline: bool = False) -> list[Link]:
    """The wheels of a page or a directory. Raises NotFoundError if it does not exist."""
    if url.startswith("file:") and (path := get_local_path(url)).is_dir():
        targets = [wheel.as_uri() for wheel in sorted(path.glob("*.whl"))]
    else:
        with tempfile.TemporaryDirectory() as temp_directory:
            _download(split_login(url)[0], url, page := Path(temp_directory, "page"), indexes, None, offline)
            (parser := _AnchorParser()).feed(page.read_text("utf-8", "replace"))
        targets = [urljoin(split_login(url)[0], target) for target in parser.targets]
    return [link for target in targets if (link := parse_link(target, url))]


def get_local_path(url: str) -> Path:
    from urllib.request import url2pathname

    return Path(url2pathname(urlsplit(url).path))


def matches_stack(version: str, stack: Stack) -> bool:
    """Whether the local version of `version` allows the stack's torch, CUDA and C++ ABI."""
    return parse_local_version(version).matches_stack(stack, bool(get_cxx11_abi(stack)) if stack.torch else None)


def select_link(
    links: Iterable[Link], requirement: Requirement, stack: Stack, preferred: str | None = None
) -> Link | None:
    """The newest of `links` that satisfies `requirement` and runs on `stack`, or the file `preferred` if it does."""
    tags = rank_tags(stack.platform or "", stack.python or "", "2.39")
    ranked = [
        (
            link.file == preferred,
            Version(link.version.public),
            parse_local_version(str(link.version)).cuda == (stack.torch_cuda or stack.cuda),
            -min(ranks),
            link,
        )
        for link in links
        if link.name == requirement.name
        and matches_stack(str(link.version), stack)
        and (ranks := [tags[tag] for tag in parse_wheel_filename(link.file)[3] if tag in tags])
    ]
    allowed = set(requirement.specifier.filter(entry[-1].version for entry in ranked))
    return max(
        (entry for entry in ranked if entry[-1].version in allowed), key=lambda entry: entry[:-1], default=(None,)
    )[-1]


def pin_link(
    link: Link, indexes: Indexes, listener: Listener, previous: Sequence[Wheel] = (), *, offline: bool = False
) -> Wheel:
    """Bring the file into the cache. A remote file keeps the hash that it has in `previous`."""
    earlier = next((wheel.sha256 for wheel in previous if (wheel.index, wheel.file) == (LINKS, link.file)), None)
    is_local = link.url.startswith("file:")
    path = fetch_link(link, link.sha256 or (None if is_local else earlier), indexes, listener, offline=offline)
    return Wheel(
        name=link.name,
        version=str(link.version),
        index=LINKS,
        file=link.file,
        sha256=path.parent.name,
        size=path.stat().st_size,
    )


def get_cached_path(wheel: Wheel) -> Path:
    return get_cache_path("archives") / wheel.sha256 / wheel.file


def find_cached_file(wheel: Wheel) -> Path | None:
    path = get_cached_path(wheel)
    return path if path.is_file() and hash_file(path) == wheel.sha256 else None


def fetch_link(link: Link, sha256: str | None, indexes: Indexes, listener: Listener, *, offline: bool = False) -> Path:
    """Return the cached file, in a directory that is named by its hash."""
    (archives := get_cache_path("archives")).mkdir(parents=True, exist_ok=True)
    key = sha256 or hashlib.sha256(link.url.encode()).hexdigest()
    with acquire_file_lock(archives / f"{key}.lock", f"`{link.file}`", listener):
        if (path := archives / key / link.file).is_file() and hash_file(path) == sha256:
            os.utime(path.parent)  # for `cache prune`
            return path
        path.parent.mkdir(exist_ok=True)
        try:
            _download(link.url, link.origin, partial := path.with_name("partial"), indexes, listener, offline)
            if (actual_hash := hash_file(partial)) != (sha256 or actual_hash):
                hint = f"if its publisher replaced it, run `provision lock --upgrade-package {link.name}`"
                raise ResourceError(f"`{link.file}` has the sha256 {actual_hash}, not {sha256}", hint)
            if not zipfile.is_zipfile(partial):
                raise ResourceError(f"`{link.file}` is not a wheel", "check its URL: a sign-in page may replace it")
            (archives / actual_hash).mkdir(exist_ok=True)
            return partial.replace(archives / actual_hash / link.file)
        finally:
            path.with_name("partial").unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()


def read_wheel_requirements(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        if not (
            name := next(
                (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)), None
            )
        ):
            raise InputError(f"`{path.name}` has no metadata", "use another file")
        return BytesHeaderParser().parsebytes(archive.read(name)).get_all("Requires-Dist", [])


def _download(url: str, origin: str, path: Path, indexes: Indexes, listener: Listener | None, offline: bool) -> None:
    name = unquote(urlsplit(url).path).rstrip("/").rpartition("/")[2]
    if offline and not url.startswith("file:"):
        raise ResourceError(f"`{name}` is not in the cache", "run once without `--offline`")
    with report_step(listener or (lambda event: None), f"Fetching {name}", unit="bytes") as advance:
        download_file(url, origin, path, indexes, advance)
