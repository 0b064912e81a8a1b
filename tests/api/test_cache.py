"""What `cache prune` and the cache's other deletions keep and remove."""

import os
import shutil
from pathlib import Path

import pytest

from provision import api
from provision.utils.cache_paths import get_cache_root, list_cache_entries
from tests.support.archives import make_sdist
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import EventRecorder, commit_files, make_pure_project, read_module_value, write_files

USER_FILES = dict.fromkeys(
    (
        ".fetching-data/part",
        "builds/my-app/main.c",
        "built-wheels/mine/mine.whl",
        "conda.lock",
        "conda/.my-environment/notes.txt",
        "conda/mine-1.0-0/info/index.json",
        "logs/train-20260101.log",
        "logs/train.log",
        "packs/work/notes.txt",
        "probes/linear.pt",
        "repodata/repomd.xml",
        "seals/photo.jpg",
        "sources/archives/data/data.tar",
        "sources/git/myrepo/README",
        "sources/sdist/mine/setup.py",
        "uv.lock",
        "uv/files-v0/00/data",
        "uv/notes/todo.txt",
    ),
    "the user's data",
)


@pytest.fixture
def cache_directory(mirror):
    return Path(os.environ["PROVISION_CACHE_DIR"])


@pytest.fixture
def extension_project(project, mirror, tmp_path):
    """A project with conda packages, a wheel, an sdist and a git checkout."""
    mirror.add_wheels("pypi", make_sdist("a", "1.0", make_pure_project("a")))
    commit_files(tmp_path / "repository", make_pure_project("b", "VALUE = 2"))
    extensions = '[extensions]\na = "1.0"\nb = { git = "repository" }\n'
    project.recipe.write_text(f'{CUDA_RECIPE}[dependencies]\npypi = ["six"]\n{extensions}')
    return project


def read_user_files(directory):
    return {name: (directory / name).read_text() for name in USER_FILES if (directory / name).exists()}


def test_user_files_survive_create_and_prune(project, cache_directory):
    write_files(cache_directory, USER_FILES)
    project.write(pypi=["six"])
    project.create()
    api.remove(prefix=project.prefix)
    api.prune_caches(0)
    assert read_user_files(cache_directory) == USER_FILES
    assert api.cache_info().caches["sources"].size == 0


def test_user_files_added_later_survive_prune(project, cache_directory):
    project.write(pypi=["six"])
    project.create()
    api.remove(prefix=project.prefix)
    write_files(cache_directory, USER_FILES)
    freed_bytes = api.prune_caches(0)
    assert read_user_files(cache_directory) == USER_FILES
    assert freed_bytes["conda packages"] > 0
    assert freed_bytes["wheels"] > 0


def test_prune_skips_foreign_names_inside_the_cache_root(cache_directory):
    names = ("logs/train.log", "builds/my-app/main.c", "sources/git/myrepo/README", "conda/my-old-env/x", "probes/a")
    write_files(get_cache_root(), dict.fromkeys(names, "data"))
    api.prune_caches(0)
    assert all((get_cache_root() / name).exists() for name in names)


def test_legacy_cache_is_usable_offline_and_stays_intact(extension_project, cache_directory, tmp_path):
    extension_project.create()
    api.remove(prefix=extension_project.prefix)
    root = get_cache_root()
    for path in list(root.iterdir()):  # the layout of earlier releases
        path.rename(cache_directory / path.name)
    root.rmdir()
    write_files(cache_directory, USER_FILES)
    legacy_paths = set(cache_directory.rglob("*"))
    extension_project.create(offline=True)
    assert EventRecorder(extension_project.events).pop_built_names() == []
    assert read_module_value(extension_project.prefix, "b") == "2"
    api.remove(prefix=extension_project.prefix)
    api.prune_caches(0)
    assert legacy_paths <= set(cache_directory.rglob("*"))
    assert read_user_files(cache_directory) == USER_FILES


def test_prune_keeps_what_a_live_environment_needs_offline(extension_project, tmp_path):
    extension_project.create()
    api.prune_caches(0)
    shutil.rmtree(tmp_path / "repository")
    extension_project.create(prefix=tmp_path / "second", offline=True)
    assert EventRecorder(extension_project.events).pop_built_names() == []
    api.prune_caches(0)
    shutil.rmtree(get_cache_root() / "built-wheels")
    extension_project.create(prefix=tmp_path / "third", offline=True)
    assert EventRecorder(extension_project.events).pop_built_names() == ["a", "b"]


def test_prune_drops_everything_of_a_removed_environment(extension_project):
    extension_project.create()
    shutil.rmtree(extension_project.prefix)
    api.prune_caches(0)
    areas = ("built-wheels", "builds", "git", "sdists", "environments", "seals")
    assert [entry for area in areas for entry in list_cache_entries(area)] == []
    assert [*get_cache_root().glob("conda/*/"), *get_cache_root().glob("uv/archive*/*/")] == []


def test_prune_drops_a_wheel_that_left_the_lock(project):
    project.write(pypi=["six"])
    project.create()
    project.write()
    project.create()
    api.prune_caches(0)
    assert list(get_cache_root().glob("uv/archive*/*/six")) == []


def test_prune_drops_archives_by_age(project, tmp_path):
    project.create()
    api.pack(project.recipe, output=tmp_path / "environment.pack")
    api.prune_caches()
    assert list_cache_entries("archives") != []
    api.prune_caches(0)
    assert list_cache_entries("archives") == []
