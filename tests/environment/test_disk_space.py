"""The disk estimate covers what an install writes."""

import shutil
import subprocess

import pytest

from provision import api
from provision.environment.disk_space import estimate_space
from provision.environment.model import open_environment
from provision.lock.file import read_lock
from tests.conftest import run_provision


def set_free_bytes(monkeypatch, free_bytes):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=free_bytes))


def test_a_full_cache_still_needs_space_for_the_copies(project, tmp_path, monkeypatch):
    project.create()
    set_free_bytes(monkeypatch, 1000)
    with pytest.raises(api.ResourceError) as refused:
        project.create(prefix=tmp_path / "new")
    assert str(tmp_path / "new") in refused.value.message


def test_the_cache_and_the_copies_are_summed_on_one_disk(project, monkeypatch):
    api.lock()
    locked = read_lock(project.lock).platforms["linux-64"]
    estimate = estimate_space(locked.conda, locked.wheels, can_link=True)
    set_free_bytes(monkeypatch, max(estimate) + 1)
    with pytest.raises(api.ResourceError, match="GB free"):
        project.create()
    set_free_bytes(monkeypatch, sum(estimate) + 1)
    assert project.create().ok


@pytest.mark.real
def test_the_estimate_matches_a_real_install(tmp_path, real_variables, monkeypatch):
    cache, prefix = tmp_path / "cache", tmp_path / "env"
    arguments = ["create", "cuda-12.8", "--gpu", "9.0", "--no-verify", "--prefix", prefix]
    assert run_provision(*arguments, env=real_variables | {"PROVISION_CACHE_DIR": str(cache)}).returncode == 0
    used_bytes = int(subprocess.check_output(["du", "-scB1", cache, prefix]).split()[-2])
    locked = open_environment(prefix).locked
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "empty"))
    # `du` counts a clone in full, and a hard link once.
    can_link = any(path.stat().st_nlink > 1 for path in prefix.glob("lib/*.so*"))
    assert used_bytes <= sum(estimate_space(locked.conda, locked.wheels, can_link=can_link)) <= 1.25 * used_bytes
