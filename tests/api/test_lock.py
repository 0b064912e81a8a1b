"""`lock`: the least change, the same bytes, and damaged files."""

from pathlib import Path

import pytest

from provision import api
from provision.lock.file import read_lock
from provision.recipe.find import get_builtin_directory, read_builtin_recipes
from provision.utils.platforms import PLATFORMS
from tests.support.archives import make_conda_package, make_wheel
from tests.support.fake_stack import CUDA_RECIPE, TORCH_RECIPE


@pytest.fixture
def outdated(project, mirror):
    """Locked when every package was at 1; 2 came out in March."""
    for version, date, stamp in (("1", "2026-01-01", 1767225600000), ("2", "2026-03-01", 1772323200000)):
        mirror.add_conda("conda-forge", *(make_conda_package(name, version, timestamp=stamp) for name in ("ca", "c_b")))
        mirror.add_wheels("pypi", make_wheel("wa", version), make_wheel("w-b", version), uploaded=f"{date}T00:00:00Z")
        if version == "1":
            project.write(conda=["ca", "c_b"], pypi=["wa", "w-b"])
            api.lock()
    return project


def read_versions(project):
    return [project.read_pins()[name] for name in ("ca", "c_b", "wa", "w-b")]


def test_pins_are_preserved_when_the_recipe_grows(outdated, provision):
    outdated.write(conda=["ca", "c_b"], pypi=["wa", "w-b", "six"])
    assert provision("lock").stdout == "wrote provision.lock\n  linux-64  + six 1.17.0\n"
    assert read_versions(outdated) == ["1", "1", "1", "1"]


def test_upgrading_some_packages_moves_only_those(outdated, provision):
    result = provision("lock", "--upgrade-package", "C-B", "--upgrade-package", "w_b")
    assert result.stdout.splitlines()[1:] == ["  linux-64  ~ c_b 1 -> 2", "  linux-64  ~ w-b 1 -> 2"]
    api.lock(upgrade=True)
    assert read_versions(outdated) == ["2", "2", "2", "2"]


def test_upgrading_an_unknown_package_names_the_nearest(outdated):
    with pytest.raises(api.InputError) as refused:
        api.lock(upgrade_packages=["setuptool"])
    assert refused.value.hint == "did you mean `setuptools`?"


def test_a_cut_off_date_moves_newer_pins_back_and_is_stored(outdated):
    api.lock(upgrade=True)
    api.lock(exclude_newer="2026-02-01")
    assert read_versions(outdated) == ["1", "1", "1", "1"]
    api.lock(upgrade_packages=["ca", "wa"])
    assert read_versions(outdated) == ["1", "1", "1", "1"]


def test_comments_and_order_change_nothing(project, provision):
    project.write(TORCH_RECIPE, pypi=["six", "numpy"])
    api.lock()
    first = project.lock.read_bytes()
    project.recipe.write_text(f'# mine\n[dependencies]\npypi = ["NumPy", "six"]  # two\n{TORCH_RECIPE}')
    assert provision("lock", "--check").stdout == "provision.lock is current\n"
    project.lock.unlink()
    api.lock()
    assert project.lock.read_bytes() == first
    assert b"://" not in first
    assert b"127.0.0.1" not in first


def test_check_needs_no_network_and_says_why_a_lock_is_stale(project, mirror, provision):
    assert "does not exist" in provision("lock", "--check").stdout
    api.lock()
    project.write(pypi=["six"])
    mirror.requests.clear()
    result = provision("lock", "--check")
    assert result.returncode == 1
    assert "the recipe has changed" in result.stdout
    assert not mirror.requests


def test_all_locks_every_recipe_for_every_platform_and_reads_each_index_once(project, mirror, tmp_path):
    (tmp_path / "recipes").mkdir()
    for name, stack in (("one", CUDA_RECIPE), ("two", TORCH_RECIPE)):
        (tmp_path / f"recipes/{name}.toml").write_text(f"{stack}[target]\nplatforms = {list(PLATFORMS)}\n")
    result = api.lock(all_recipes=True)
    assert [lock.path for lock in result.locks] == ["provision.lock", "lockfiles/one.lock", "lockfiles/two.lock"]
    assert set(read_lock(tmp_path / "lockfiles/two.lock").platforms) == set(PLATFORMS)
    indexes = [seen.path for seen in mirror.requests if seen.path.endswith("repodata.json") and seen.method == "GET"]
    assert len(indexes) == len(set(indexes)) == 4


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text.replace("\n[", "\n<<<<<<< HEAD\n[", 1), "merge-conflict"),
        (lambda text: text[: text.rindex("\n[")], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: text.replace("format = 1", "format = 2"), "newer"),
        (lambda text: text.replace('file = "python-', 'file = "../python-'), "not a valid lock"),
    ],
)
def test_a_damaged_lock_is_reported_and_never_overwritten_unasked(project, spoil, cause):
    api.lock()
    original_text = project.lock.read_text()
    project.lock.write_text(spoil(original_text))
    for command in (api.lock, api.plan, project.create, lambda: api.lock(check=True)):
        with pytest.raises(api.InputError, match=cause):
            command()
    assert project.lock.read_text() == spoil(original_text)
    if cause == "newer":
        with pytest.raises(api.InputError, match="newer"):
            api.lock(upgrade=True)
    else:
        api.lock(upgrade=True)
        assert project.lock.read_text() == original_text


def test_a_lock_checked_out_with_crlf_is_current(project):
    api.lock()
    project.lock.write_bytes(project.lock.read_bytes().replace(b"\n", b"\r\n"))
    assert api.lock().locks[0].status == "unchanged"


def test_plan_shows_what_the_lock_pins(project, mirror):
    mirror.remove_packages(r"gxx_impl_linux-64-1[34]")
    api.lock()
    choice = api.plan().platforms["linux-64"]
    assert choice.compiler == "gcc 12"
    assert "the lock pins it" in choice.reasons["compiler"]


def test_the_shipped_locks_are_current(tmp_path, monkeypatch):
    monkeypatch.chdir(get_builtin_directory().parent)
    statuses = {Path(lock.recipe).stem: lock.status for lock in api.lock(all_recipes=True, check=True).locks}
    assert statuses == {
        builtin.name: "current" if builtin.lock_path.exists() else "skipped" for builtin in read_builtin_recipes()
    }
    assert {statuses[name] for name in ("cuda-12.8", "cuda-13.0", "torch-2.9-cu128")} == {"current"}


def test_gpu_option_replaces_the_assumed_gpus(mirror, tmp_path):
    (recipe := tmp_path / "provision.toml").write_text('[stack]\npython = "3.11"\ncuda = "12.8"\n')
    api.lock(recipe, gpus=["sm_120"])
    assert read_lock(recipe.with_suffix(".lock")).assumed.gpus == ("12.0",)
