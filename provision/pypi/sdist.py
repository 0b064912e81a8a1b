"""Source distributions: choosing one without building it, downloading it and unpacking it."""

import os
import shutil
import sys
import tempfile
import tomllib
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from provision.lock.packages import Sdist
from provision.pypi.download import download_file
from provision.pypi.indexes import Indexes
from provision.utils.cache_paths import get_cache_path
from provision.utils.errors import RefusedError, ResourceError
from provision.utils.events import Listener, report_step
from provision.utils.files import acquire_file_lock, hash_file, replace_atomically


class SdistRequest(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    specifier: str
    index: str
    python: str
    exclude_newer: datetime | None = None
    offline: bool = False


class NoSdistError(RefusedError):
    """The index responded, and has no matching sdist."""


def pin_sdist(request: SdistRequest, indexes: Indexes, listener: Listener) -> tuple[str, Sdist]:
    """The newest release that has an sdist, and that file, which is then in the cache."""
    number, listed = query_index(request, indexes)
    if not (sha256 := listed.get("hashes", {}).get("sha256")):
        raise RefusedError(f"the index gives no sha256 for `{listed['name']}`", "use an index that gives one")
    sdist = Sdist(index=request.index, file=listed["name"], sha256=sha256)
    _fetch_sdist(request, sdist, indexes, listener, listed["url"])
    return number, sdist


def unpack_sdist(request: SdistRequest, sdist: Sdist, directory: Path, indexes: Indexes, listener: Listener) -> Path:
    """Unpack the sdist into `directory` and return its root. Only the archive is cached, since it has a hash."""
    import tarfile

    archive = _fetch_sdist(request, sdist, indexes, listener)
    shutil.rmtree(directory, ignore_errors=True)
    try:
        if archive.suffix == ".zip":
            shutil.unpack_archive(archive, directory)
        else:
            shutil.unpack_archive(archive, directory, filter="data")
    except (shutil.ReadError, tarfile.TarError, EOFError) as error:
        raise RefusedError(f"cannot unpack `{sdist.file}`: {error}", "choose another version, or use `git`") from None
    tops = list(directory.iterdir())
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else directory


def _fetch_sdist(
    request: SdistRequest, sdist: Sdist, indexes: Indexes, listener: Listener, url: str | None = None
) -> Path:
    path = get_cache_path("sdists") / sdist.sha256 / sdist.file
    path.parent.parent.mkdir(parents=True, exist_ok=True)
    with acquire_file_lock(path.parent.with_suffix(".lock"), f"`{sdist.file}`", listener):
        path.parent.mkdir(exist_ok=True)
        os.utime(path.parent)  # for `cache prune`
        if path.is_file() and hash_file(path) == sdist.sha256:
            return path
        if request.offline:
            raise ResourceError(f"`{sdist.file}` is not in the cache", "run once without `--offline`")
        url = url or query_index(request, indexes)[1]["url"]
        with (
            report_step(listener, f"Downloading {sdist.file}", unit="bytes") as advance,
            replace_atomically(path) as partial,
        ):
            download_file(url, indexes.get_url(sdist.index), partial, indexes, advance)
            if (actual_hash := hash_file(partial)) != sdist.sha256:
                hint = f"if its publisher replaced it, run `provision lock --upgrade-package {request.name}`"
                raise ResourceError(f"`{sdist.file}` has the sha256 {actual_hash}, not {sdist.sha256}", hint)
    return path


def query_index(request: SdistRequest, indexes: Indexes) -> tuple[str, dict[str, Any]]:
    import tomli_w

    from provision.pypi.uv import extract_uv_error, make_resource_error, run_uv

    with tempfile.TemporaryDirectory() as temp_directory:
        # With empty dependency metadata, uv does not run `setup.py`.
        Path(temp_directory, "uv.toml").write_text(tomli_w.dumps({"dependency-metadata": [{"name": request.name}]}))
        Path(temp_directory, "requirements.in").write_text(request.name + request.specifier)
        arguments = [
            "pip",
            "compile",
            "--quiet",
            "--directory",
            temp_directory,
            "--config-file=uv.toml",
            "requirements.in",
        ]
        arguments += ["--no-deps", "--no-binary=:all:", "--output-file=pylock.toml"]
        arguments += ["--python", sys.executable, "--python-version", request.python]
        arguments += [f"--exclude-newer={request.exclude_newer.isoformat()}"] if request.exclude_newer else []
        arguments += ["--offline"] if request.offline else []
        variables = {"UV_DEFAULT_INDEX": url} if (url := indexes.get_url(request.index)) else {}
        if not (result := run_uv(arguments, indexes, variables=variables)).ok:
            reason = extract_uv_error(result)
            if "No solution found" not in reason or request.offline or "could not be queried" in reason:
                raise make_resource_error(f"look up `{request.name}`", result)
            hint = "check the name and the version; if it has only wheels, list it under `pypi`, or give its `git`"
            raise NoSdistError(f"there is no sdist of `{request.name}{request.specifier}`: {reason}", hint)
        (package,) = tomllib.loads(Path(temp_directory, "pylock.toml").read_text("utf-8"))["packages"]
        listed = package["sdist"]
        url = listed.get("url") or Path(temp_directory, listed["path"]).resolve().as_uri()
    return package["version"], {"name": unquote(urlsplit(url).path).rpartition("/")[2], **listed, "url": url}
