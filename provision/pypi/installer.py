"""Downloading and installing locked wheels with uv."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from provision.lock.packages import Wheel
from provision.pypi.indexes import Indexes
from provision.pypi.uv import make_resource_error, run_uv
from provision.utils import fingerprints
from provision.utils.cache_paths import get_cache_path
from provision.utils.cache_staging import lock_area, open_staging_directory
from provision.utils.events import Listener, report_step
from provision.utils.process import ProcessResult
from provision.utils.threads import open_thread_pool


class WheelInstaller:
    """`files` maps file names to local copies that replace downloads."""

    def __init__(self, indexes: Indexes, *, offline: bool = False, files: Mapping[str, Path] | None = None) -> None:
        self._indexes = indexes
        self._offline = offline
        self._files = files or {}
        self.downloaded: set[str] = set()  # in this run, so that uv has just checked them against their hashes

    def download(self, wheels: Sequence[Wheel], target: Sequence[str], listener: Listener) -> None:
        """Fill uv's cache, before the Python that they are for is installed."""
        missing_wheels = [wheel for wheel in wheels if not is_cached(wheel)]
        if not missing_wheels:
            return
        sizes = {wheel.name: wheel.size or 0 for wheel in missing_wheels}
        title = f"{'Reading' if self._offline else 'Downloading'} {len(missing_wheels)} wheels"
        with (
            _open_download_directory(listener) as staging,
            report_step(listener, title, sum(sizes.values()) or None, "bytes") as advance,
        ):

            def report_progress(line: str) -> None:
                if result := re.fullmatch(r"\s*Downloaded (\S+)", line):
                    self.downloaded.add(result[1])
                    advance(sum(size for name, size in sizes.items() if name in self.downloaded), None)

            def fetch(group: list[Wheel]) -> None:
                # uv has no download command. An install beside the cache costs only hard links.
                with tempfile.TemporaryDirectory(dir=staging) as temp_directory:
                    options = [*target, "--target", temp_directory, "--link-mode=hardlink"]
                    if not (result := self._run(group, options, self._offline, report_progress)).ok:
                        raise make_resource_error("download the wheels", result)

            groups = self._group_by_origin(missing_wheels)
            with open_thread_pool(len(groups)) as workers:
                for fetching in [workers.submit(fetch, group) for group in groups]:
                    fetching.result()

    def install(self, wheels: Sequence[Wheel], python: Path, listener: Listener, *, reinstall: bool = True) -> None:
        """Reinstalling also makes uv query the interpreter again, which takes longer than a small wheel."""
        options = ["--python", str(python), "--link-mode=hardlink", *["--reinstall"] * reinstall]
        for group in self._group_by_origin(wheels):
            # Everything is in the cache by now, unless someone has emptied it.
            result = self._run(group, options, offline=True)
            if not result.ok and not self._offline:
                self.evict(group)
                with _open_download_directory(listener):
                    result = self._run(group, options, offline=False)
            if not result.ok:
                raise make_resource_error("install the wheels", result)

    def evict(self, wheels: Sequence[Wheel]) -> None:
        for wheel in wheels:
            fingerprints.write_fingerprint(wheel.sha256, None)
        if not (result := run_uv(["cache", "clean", *(wheel.name for wheel in wheels)], self._indexes)).ok:
            raise make_resource_error("clean the wheel cache", result)

    def _group_by_origin(self, wheels: Sequence[Wheel]) -> list[list[Wheel]]:
        """One run of uv sees one index, so a package can come from no other."""
        groups: dict[str | None, list[Wheel]] = {}
        for wheel in wheels:
            groups.setdefault(None if wheel.file in self._files else wheel.index, []).append(wheel)
        return list(groups.values())

    def _run(
        self, group: list[Wheel], options: list[str], offline: bool, on_line: Callable[[str], None] | None = None
    ) -> ProcessResult:
        local = group[0].file in self._files
        url = None if local else self._indexes.get_url(group[0].index)
        lines = [
            f"{wheel.name} @ {self._files[wheel.file].absolute().as_uri()}"
            if local
            else f"{wheel.name}=={wheel.version}"
            for wheel in group
        ]
        with tempfile.TemporaryDirectory() as temp_directory:
            listing = Path(temp_directory, "wheels.txt")
            listing.write_text(
                "".join(f"{line} --hash=sha256:{wheel.sha256}\n" for line, wheel in zip(lines, group, strict=True))
            )
            arguments = ["pip", "install", "--no-deps", "--require-hashes", "--only-binary=:all:", *options]
            arguments += ["--offline"] if offline or local else []
            variables = {"UV_DEFAULT_INDEX": url} if url else {}
            return run_uv([*arguments, "--requirements", listing], self._indexes, variables=variables, on_line=on_line)


@contextmanager
def _open_download_directory(listener: Listener) -> Iterator[Path]:
    with open_staging_directory("uv", listener) as staging:

        def clear_unused_store() -> None:
            with lock_area("uv", listener) as active:
                if active == [staging]:
                    clear_uv_file_store()

        clear_unused_store()
        yield staging
        clear_unused_store()


def clear_uv_file_store() -> None:
    """uv links a new download's files to those of the same digest in a store, even if they were edited since.

    The store holds only further links to cached files, so nothing is lost with it.
    """
    for store in get_cache_path("uv").glob("files-v*"):
        for path in fingerprints.walk_files(store):
            with suppress(FileNotFoundError):
                os.unlink(path)


def is_cached(wheel: Wheel) -> bool:
    """Whether it has been installed from this cache before."""
    return fingerprints.read_fingerprint(wheel.sha256) is not None


def uninstall_wheels(names: Sequence[str], python: Path) -> None:
    if names and not (result := run_uv(["pip", "uninstall", "--python", python, *names])).ok:
        raise make_resource_error("remove the old wheels", result)
