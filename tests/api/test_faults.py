"""What rattler and uv alone do not survive: bad servers, edited files, full disks, kills and races."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from provision import api
from provision.environment.model import open_environment
from provision.utils.cache_paths import get_cache_root
from provision.utils.files import acquire_file_lock
from tests.support.archives import make_conda_package, make_wheel
from tests.support.environments import hash_environment_files, wait_until

CONDA, WHEEL = r"cuda-cccl_linux-64-12\.8.*\.conda$", r"six-1\.17.*\.whl$"
TARGETS = pytest.mark.parametrize(("pattern", "name"), [(CONDA, "cuda-cccl"), (WHEEL, "six")], ids=["conda", "wheel"])


@pytest.fixture
def locked(project, monkeypatch):
    monkeypatch.setenv("PROVISION_STALL_SECONDS", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "1")
    project.write(pypi=["six"])
    api.lock()
    return project


@TARGETS
@pytest.mark.parametrize("fault", ["stall", "stall-body", "truncate", 429, 500])
def test_a_passing_fault_is_retried(locked, mirror, pattern, name, fault):
    mirror.fail(pattern, fault, times=1)
    assert locked.create().ok
    assert [seen.fault for seen in mirror.requests if seen.fault] == [fault]


@TARGETS
@pytest.mark.parametrize("fault", ["stall-body", "truncate", 500, 404, "html", "wrong-bytes"])
def test_a_lasting_fault_names_the_package_and_keeps_finished_downloads(locked, mirror, pattern, name, fault):
    mirror.fail(pattern, fault)
    with pytest.raises(api.ResourceError) as failed:
        locked.create()
    assert name in failed.value.message
    assert failed.value.hint
    assert len(mirror.get_requested_paths(pattern)) <= 30
    with pytest.raises(api.RefusedError, match="incomplete"):
        open_environment(locked.prefix)
    result = {directory.name for directory in (get_cache_root() / "conda").glob("[!.]*/")}
    mirror.clear_faults()
    mirror.requests.clear()
    assert locked.create().ok
    assert not {path.rpartition("/")[2].removesuffix(".conda") for path in mirror.get_requested_paths()} & result


@TARGETS
def test_a_slow_download_is_never_cut_off(locked, mirror, pattern, name):
    mirror.fail(pattern, "throttle", seconds=3)
    assert locked.create().ok
    assert len([seen for seen in mirror.requests if seen.fault]) == 1


@pytest.mark.parametrize("pattern", ["repodata.json$", "/pypi/six/$"])
@pytest.mark.parametrize("fault", ["stall", 500, "html"])
def test_a_broken_index_leaves_the_lock_as_it_was(locked, mirror, pattern, fault):
    before = locked.lock.read_bytes()
    shutil.rmtree(get_cache_root())
    mirror.fail(pattern, fault)
    with pytest.raises(api.ResourceError):
        api.lock(upgrade=True)
    assert locked.lock.read_bytes() == before


def test_a_failed_wheel_download_leaves_the_old_environment_usable(locked, mirror):
    locked.create()
    locked.write(pypi=["six", "numpy"])
    mirror.fail(r"numpy.*\.whl$", 404)
    with pytest.raises(api.ResourceError, match="numpy"):
        locked.create()
    assert open_environment(locked.prefix)


def _edit(path):
    with path.open("r+b") as file:
        file.write(b"#")


def _edit_and_hide(path):
    status = path.stat()
    _edit(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def installed(project, mirror):
    # uv keeps one copy of each file of 1 KiB or more, for all wheels that hold it.
    mirror.add_wheels(
        "pypi", *(make_wheel("tool", suffix, {"tool/__init__.py": "VALUE = 1\n" * 200}) for suffix in "12")
    )
    project.write(pypi=["tool==1"])
    project.create()
    header = (project.prefix / "cuda/include/cub/version.cuh").resolve()
    project.files = {"conda": header, "wheel": project.site / "tool/__init__.py"}
    return project


@pytest.mark.parametrize("kind", ["conda", "wheel"])
@pytest.mark.parametrize("harm", [_edit, _edit_and_hide, os.unlink])
def test_verify_finds_damage_and_create_repairs_it(installed, kind, harm):
    clean = hash_environment_files(installed.prefix)
    assert api.verify(prefix=installed.prefix).checks[0].status == "passed"
    harm(installed.files[kind])
    files = api.verify(prefix=installed.prefix).checks[0]
    assert files.status == "failed"
    assert str(installed.files[kind].relative_to(installed.prefix)) in files.detail
    with pytest.raises(api.RefusedError, match="damaged"):
        api.run(["true"], prefix=installed.prefix)
    installed.create()
    assert hash_environment_files(installed.prefix) == clean


@pytest.mark.parametrize(
    "path",
    ["cuda/include/cuda.h", "cuda/bin/nvcc.profile", "activate.sh", "conda-meta/python-*", "lib/*/*/tool-1*/RECORD"],
)
def test_links_scripts_and_records_are_checked_too(installed, path):
    clean, harmed = hash_environment_files(installed.prefix), next(installed.prefix.glob(path))
    harmed.unlink()
    harmed.write_text("{")
    assert api.verify(prefix=installed.prefix).checks[0].status == "failed"
    installed.create()
    assert hash_environment_files(installed.prefix) == clean


@pytest.mark.parametrize("kind", ["conda", "wheel"])
@pytest.mark.parametrize("harm", [_edit, os.unlink])
def test_damage_to_the_cache_reaches_no_new_environment(installed, tmp_path, kind, harm):
    clean, file = hash_environment_files(installed.prefix), installed.files[kind]
    harm(next(path for path in get_cache_root().rglob(file.name) if path.read_bytes() == file.read_bytes()))
    installed.create(prefix=tmp_path / "new")
    assert hash_environment_files(tmp_path / "new") == clean


def test_an_edit_does_not_reach_another_wheel_that_holds_the_same_file(installed, tmp_path):
    _edit(installed.files["wheel"])
    installed.write(pypi=["tool==2"])
    installed.create(prefix=tmp_path / "new")
    assert next(tmp_path.glob("new/lib/*/*/tool/__init__.py")).read_text() == "VALUE = 1\n" * 200


def test_prune_frees_a_wheel_with_large_files_once_no_environment_holds_it(installed):
    api.remove(prefix=installed.prefix)
    api.prune_caches(0)
    assert not list(get_cache_root().glob("uv/archive*/*/tool"))


def test_a_file_that_was_replaced_under_its_name_is_replaced_in_the_prefix(project, mirror):
    project.write(conda=["data"], pypi=["tool"])
    for content in ("first", "second"):
        mirror.add_conda("conda-forge", make_conda_package("data", "1", {"share/data": content}))
        mirror.add_wheels("pypi", make_wheel("tool", "1", {"tool/data": content}))
        api.lock()
        project.create()
        assert (project.prefix / "share/data").read_text() == (project.site / "tool/data").read_text() == content


def test_too_little_disk_is_refused_before_any_download(locked, mirror, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    mirror.requests.clear()
    with pytest.raises(api.ResourceError, match="GB free"):
        locked.create()
    assert not mirror.requests
    assert os.listdir(locked.prefix) == ["provision-meta"]


def test_a_disk_that_fills_midway_is_trouble_and_the_next_run_recovers(locked, mirror, tmp_path):
    mirror.add_conda("conda-forge", make_conda_package("big", "1", {"share/big": bytes(300_000)}))
    locked.write(conda=["big"])
    api.lock()
    limited = f"trap '' XFSZ; ulimit -f 200; exec {sys.executable} -m provision create --no-verify --prefix env"
    result = subprocess.run(["bash", "-c", limited], capture_output=True, text=True)
    assert result.returncode == 3
    assert "big" in result.stderr
    locked.create()
    assert (locked.prefix / "share/big").stat().st_size == 300_000


@pytest.mark.parametrize("command", [["create", "--no-verify"], ["lock"]])
def test_a_cache_that_cannot_be_written_is_reported(locked, provision, monkeypatch, command):
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(locked.recipe / "cache"))
    result = provision(*command)
    assert result.returncode == 3
    assert "PROVISION_CACHE_DIR" in result.stderr


@pytest.mark.parametrize("resource", ["prefix", "cache"])
def test_a_second_process_waits_and_says_so(locked, resource):
    sequence = locked.prefix / "provision-meta/busy.lock" if resource == "prefix" else get_cache_root() / "conda.lock"
    command = [sys.executable, "-m", "provision", "create", "--no-verify", "--prefix", locked.prefix]
    with acquire_file_lock(sequence, "", print):
        second = subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
        assert any("waiting for another process" in line for line in second.stderr)
        assert second.poll() is None
        assert not (locked.prefix / "bin").exists()
    second.communicate()
    assert second.returncode == 0


@TARGETS
def test_a_stalled_download_delays_only_its_own_prefix(locked, mirror, monkeypatch, pattern, name):
    monkeypatch.setenv("PROVISION_STALL_SECONDS", "300")
    mirror.add_wheels("pypi", make_wheel("tool", "1", {"tool/data": "data"}))
    mirror.fail(pattern, "stall-body", times=1)
    command = [sys.executable, "-m", "provision"]
    with subprocess.Popen([*command, "create", "--no-verify", "--prefix", "stalled"]) as stalled:
        try:
            wait_until(lambda: any(request.fault for request in mirror.requests))
            locked.write(pypi=["tool"])
            assert locked.create().ok
            assert stalled.poll() is None
            pruning = subprocess.Popen([*command, "cache", "prune", "--days=0"], stderr=subprocess.PIPE, text=True)
            assert any("waiting for another process" in line for line in pruning.stderr)
        finally:
            stalled.terminate()
    pruning.communicate()
    assert pruning.returncode == 0
    assert not list(get_cache_root().glob(".fetching-*"))
    assert api.verify(prefix=locked.prefix).checks[0].status == "passed"


@pytest.mark.parametrize("damaged", [None, "conda", "wheel"])
def test_a_read_only_site_cache_replaces_downloads(installed, mirror, monkeypatch, tmp_path, damaged):
    site, access, clean = get_cache_root(), os.access, hash_environment_files(installed.prefix)
    if file := installed.files.get(damaged):
        _edit(next(path for path in site.rglob(file.name) if path.read_bytes() == file.read_bytes()))
    before = {path: path.lstat().st_mtime_ns for path in site.rglob("*")}
    # File modes do not stop root.
    monkeypatch.setattr(os, "access", lambda path, *rest, **options: path != site and access(path, *rest, **options))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    mirror.requests.clear()
    installed.create(prefix=tmp_path / "new", locked=True, offline=not damaged)
    assert len(set(mirror.get_requested_paths(r"\.(conda|whl)$"))) == bool(damaged)
    assert hash_environment_files(tmp_path / "new") == clean
    assert get_cache_root() == tmp_path / "user/provision"
    assert {path: path.lstat().st_mtime_ns for path in site.rglob("*")} == before


def test_finished_conda_downloads_survive_kill_9(locked, mirror, monkeypatch):
    monkeypatch.setenv("PROVISION_STALL_SECONDS", "300")
    mirror.fail(CONDA, "stall-body", times=1)

    def list_finished_stems():
        return {path.name for path in get_cache_root().glob(".fetching-conda_*/[!.]*/")}

    command = [sys.executable, "-m", "provision", "create", "--no-verify", "--prefix", locked.prefix]
    with subprocess.Popen(command, start_new_session=True) as killed:
        try:
            wait_until(lambda: list_finished_stems() and any(request.fault for request in mirror.requests), timeout=30)
        finally:
            os.killpg(killed.pid, signal.SIGKILL)
    finished_stems = list_finished_stems()
    mirror.requests.clear()
    assert locked.create().ok
    assert not finished_stems & {
        path.rpartition("/")[2].removesuffix(".conda") for path in mirror.get_requested_paths()
    }
