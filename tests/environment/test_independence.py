"""An edit in one environment changes neither another environment nor the cache."""

import os
import subprocess

import pytest

from provision.environment.model import open_environment
from provision.environment.wheels import unshare_environment
from provision.utils.cache_paths import get_cache_root
from provision.utils.hard_links import LARGE_BINARY_BYTES
from tests.support.archives import make_conda_package, make_wheel

LARGE_TEXT = b"#" * LARGE_BINARY_BYTES + b"\n"
LARGE_BINARY = b"\x7fELF" + bytes(LARGE_BINARY_BYTES)
SITE_PACKAGES = "lib/python*/site-packages"
EDITABLE_FILES = [
    "include/small.h",
    "include/large.h",
    "lib/libsmall.so",
    f"{SITE_PACKAGES}/tool/__init__.py",
    f"{SITE_PACKAGES}/tool/large.py",
    f"{SITE_PACKAGES}/tool-1.dist-info/METADATA",
    "share/tool.cfg",
    "bin/tool.sh",
    "share/native.db",
]
LARGE_BINARIES = ["lib/liblarge.so", f"{SITE_PACKAGES}/tool/large.so"]


@pytest.fixture
def installed(project, mirror):
    conda_files = {
        "include/small.h": "#define SMALL\n",
        "include/large.h": LARGE_TEXT,
        "lib/libsmall.so": b"\x7fELF",
        "lib/liblarge.so": LARGE_BINARY,
        "share/native.db": b"SQLite format 3" + bytes(LARGE_BINARY_BYTES),
    }
    wheel_files = {
        "tool/__init__.py": "VALUE = 1\n",
        "tool/large.py": LARGE_TEXT,
        "tool/large.so": LARGE_BINARY,
        "tool-1.data/data/share/tool.cfg": "value = 1\n",
        "tool-1.data/scripts/tool.sh": "#!/bin/sh\ntrue\n",
    }
    mirror.add_conda("conda-forge", make_conda_package("native", "1", conda_files))
    mirror.add_wheels("pypi", make_wheel("tool", "1", wheel_files))
    project.write(conda=["native"], pypi=["tool"])
    project.create()
    return project


def find_file(prefix, pattern):
    (path,) = prefix.glob(pattern)
    return path


def find_cached_file(path):
    directories = [*get_cache_root().glob("conda/native-*/"), *get_cache_root().glob("uv/archive-*/*/")]
    matches = (match for directory in directories for match in directory.rglob(path.name))
    return next(match for match in matches if match.read_bytes() == path.read_bytes())


def append_line(path):
    with path.open("ab") as file:
        file.write(b"# edited\n")


def test_edits_change_no_other_environment_and_no_cached_file(installed, mirror, tmp_path):
    installed.create(prefix=tmp_path / "other")
    expected = {pattern: find_file(installed.prefix, pattern).read_bytes() for pattern in EDITABLE_FILES}
    for pattern in EDITABLE_FILES:
        append_line(find_file(installed.prefix, pattern))
    assert {pattern: find_file(tmp_path / "other", pattern).read_bytes() for pattern in EDITABLE_FILES} == expected
    installed.create(prefix=tmp_path / "new", offline=True)
    assert {pattern: find_file(tmp_path / "new", pattern).read_bytes() for pattern in EDITABLE_FILES} == expected


def test_copies_keep_mode_and_modification_time(installed):
    for pattern in ("include/small.h", f"{SITE_PACKAGES}/tool/large.py"):
        path = find_file(installed.prefix, pattern)
        actual, expected = path.stat(), find_cached_file(path).stat()
        assert actual.st_mode & 0o700 == expected.st_mode & 0o700
        assert actual.st_mtime_ns == expected.st_mtime_ns
    assert os.access(installed.prefix / "bin/tool.sh", os.X_OK)


def test_large_binaries_are_cloned_or_linked(installed, tmp_path):
    clone = subprocess.run(["cp", "--reflink=always", installed.recipe, tmp_path / "clone"], capture_output=True)
    for pattern in LARGE_BINARIES:
        path = find_file(installed.prefix, pattern)
        assert path.read_bytes() == LARGE_BINARY
        assert path.samefile(find_cached_file(path)) == (clone.returncode != 0)


@pytest.mark.parametrize("pattern", [*EDITABLE_FILES[3:], "include/small.h", *LARGE_BINARIES])
def test_a_damaged_cached_file_reaches_no_new_environment(installed, tmp_path, pattern):
    path = find_file(installed.prefix, pattern)
    expected = path.read_bytes()
    append_line(find_cached_file(path))
    installed.create(prefix=tmp_path / "new")
    assert find_file(tmp_path / "new", pattern).read_bytes() == expected


def test_a_wheel_with_a_wrong_metadata_hash_installs_from_the_cache(project, mirror, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tests.support.archives._compute_record_hash", lambda content: "A" * 43)
        mirror.add_wheels("pypi", make_wheel("retagged", "1"))
    project.write(pypi=["retagged"])
    project.create()
    assert project.create(prefix=tmp_path / "new", offline=True).ok


def link_to_cache(prefix):
    """As earlier releases installed them."""
    paths = [find_file(prefix, pattern) for pattern in EDITABLE_FILES[:5]]
    for path in paths:
        cached_path = find_cached_file(path)
        path.unlink()
        path.hardlink_to(cached_path)
    return paths


def test_unsharing_a_hard_linked_environment_keeps_its_edits(installed):
    paths = link_to_cache(installed.prefix)
    append_line(paths[0])
    expected = [path.read_bytes() for path in paths]
    unshare_environment(open_environment(installed.prefix))
    assert [path.name for path in paths if path.stat().st_nlink > 1] == []
    assert [path.read_bytes() for path in paths] == expected


def test_a_hard_linked_environment_becomes_independent_on_the_next_create(installed):
    paths = link_to_cache(installed.prefix)
    installed.create(gpus=["8.6"])
    assert [path.name for path in paths if path.stat().st_nlink > 1] == []
