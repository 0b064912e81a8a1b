"""Pinning extensions: real uv and git, a loopback index, and sources whose `setup.py` must never run."""

import subprocess
from pathlib import Path

import pytest

from provision.lock.changes import diff_locks
from provision.lock.file import format_lock, parse_lock
from provision.pypi.project import read_project
from provision.recipe.parse import read_recipe
from provision.resolve.checkouts import find_changed_checkouts
from provision.resolve.recipe import ResolveOptions, resolve_recipe
from provision.utils.cache_paths import get_cache_root
from provision.utils.errors import InputError, RefusedError, ResourceError
from provision.utils.events import ignore_event
from tests.support.archives import make_conda_package, make_sdist, make_wheel
from tests.support.fake_stack import CUDA_RECIPE, TORCH_RECIPE
from tests.support.projects import commit_files, write_files

NEVER_RUN = "import torch\nraise SystemExit('setup.py was run')\n"


def make_setup_script(name, version="1.0", requires=()):
    return f"{NEVER_RUN}setup(name={name!r}, version={version!r}, install_requires={list(requires)!r})\n"


@pytest.fixture
def lock(tmp_path, mirror):
    def make(extensions, stack=TORCH_RECIPE, platforms=("linux-64",), **options):
        (path := tmp_path / "provision.toml").write_text(f"{stack}\n[extensions]\n{extensions}")
        return resolve_recipe(read_recipe(path), ResolveOptions(platforms=platforms, **options), ignore_event)

    return make


def get_pins(lock, platform="linux-64"):
    return {entry.name: entry for entry in lock.extensions[platform]}


def get_wheel_versions(lock, platform="linux-64"):
    return {wheel.name: wheel.version for wheel in lock.platforms[platform].wheels}


def test_an_sdist_is_pinned_with_its_requirements_and_without_its_server(lock, mirror):
    files = {"setup.py": NEVER_RUN + "import numpy\n"}
    mirror.add_wheels(
        "pypi", *(make_sdist("ops", number, files, requires=["six<1.17"]) for number in ("1.0", "1.1", "2.0"))
    )
    locked = lock('ops = "<2"')
    ops = get_pins(locked)["ops"]
    assert (ops.version, ops.sdist.file, ops.build_requires) == ("1.1", "ops-1.1.tar.gz", ("numpy", "torch"))
    assert get_wheel_versions(locked)["six"] == "1.16.0"
    assert "numpy" in get_wheel_versions(locked)
    assert "ops" not in get_wheel_versions(locked)
    assert "127.0.0.1" not in format_lock(locked)
    assert parse_lock(format_lock(locked), Path("provision.lock")) == locked


def test_the_newest_sdist_that_takes_the_stacks_torch_is_chosen(lock, mirror):
    for number, torch in (("1.0", ">=2"), ("1.1", "==2.9.1"), ("1.2", ">=2.10"), ("1.3", ">=2.11")):
        mirror.add_wheels("pypi", make_sdist("ops", number, {"setup.py": NEVER_RUN}, requires=[f"torch{torch}"]))
    assert get_pins(lock('ops = "*"'))["ops"].version == "1.1"
    with pytest.raises(RefusedError, match=r"`ops==1\.3` requires `torch>=2\.11`, not 2\.9\.1"):
        lock('ops = ">=1.2"')


def test_pins_stay_until_their_package_is_upgraded(lock, mirror, tmp_path):
    mirror.add_wheels("pypi", make_sdist("ops", "1.0", {"setup.py": NEVER_RUN}))
    first_commit = commit_files(tmp_path / "repository", {"setup.py": make_setup_script("kernels")})
    table = 'ops = "*"\nkernels = { git = "repository", rev = "main" }'
    first = lock(table)
    mirror.add_wheels("pypi", make_sdist("ops", "1.1", {"setup.py": NEVER_RUN}))
    second_commit = commit_files(tmp_path / "repository", {"new.cu": ""})
    assert lock(table, previous=first) == first
    upgraded = lock(table, previous=first, upgrade=frozenset({"ops", "kernels"}))
    assert [(entry.name, entry.before, entry.after) for entry in diff_locks(first, upgraded)] == [
        ("kernels", first_commit[:12], second_commit[:12]),
        ("ops", "1.0", "1.1"),
    ]


def test_a_tag_a_short_commit_and_a_subdirectory(lock, tmp_path):
    tagged = commit_files(tmp_path / "repository", {"ops/setup.py": make_setup_script("real-name", "3.1")}, tag="v3")
    commit_files(tmp_path / "repository", {"ops/setup.py": make_setup_script("real-name", "4.0")})
    for revision in ("v3", tagged[:8], tagged):
        (pinned,) = lock(f'alias = {{ git = "repository", rev = "{revision}", subdirectory = "ops" }}').extensions[
            "linux-64"
        ]
        assert (pinned.name, pinned.entry, pinned.version, pinned.commit) == ("real-name", "alias", "3.1", tagged)


def test_an_extension_satisfies_a_wheel_that_requires_it(lock, mirror):
    mirror.add_wheels(
        "pypi", make_sdist("runtime", "4.9.3", {"setup.py": ""}), make_wheel("conf", "1", requires=["runtime==4.9.*"])
    )
    stack = f'{CUDA_RECIPE}[dependencies]\npypi = ["conf"]\n'
    assert get_wheel_versions(lock('runtime = "4.9"', stack)).keys() & {"conf", "runtime"} == {"conf"}


def test_order_follows_requirements_and_markers_follow_the_platform(lock, tmp_path):
    write_files(
        tmp_path / "a",
        {"setup.py": make_setup_script("a", requires=["b @ git+https://example.org/b", "six; os_name == 'nt'"])},
    )
    write_files(tmp_path / "b", {"setup.py": make_setup_script("b")})
    locked = lock('a = { path = "a" }\nb = { path = "b" }', platforms=("linux-64", "win-64"))
    assert list(get_pins(locked)) == ["b", "a"]
    assert (get_pins(locked)["a"].requires, get_pins(locked, "win-64")["a"].requires) == (("b",), ("b", "six"))
    assert "six" not in get_wheel_versions(locked)
    assert "six" in get_wheel_versions(locked, "win-64")


def test_a_build_uses_the_stacks_torch_whatever_it_asks_for_in_isolation(lock, tmp_path):
    declared = '[build-system]\nrequires = ["torch==2.4.0", "oldest-supported-numpy", "setuptools<70"]\n'
    write_files(tmp_path / "a", {"pyproject.toml": declared, "setup.py": ""})
    pinned = get_wheel_versions(lock('a = { path = "a" }'))
    assert (pinned["torch"], pinned["numpy"], pinned["setuptools"]) == ("2.9.1", "2.6.0", "69.5.1")


def test_cmake_is_locked_once_for_a_project_that_runs_it(lock, mirror, tmp_path):
    mirror.add_wheels("pypi", make_wheel("cmake", "4.0"))
    mirror.add_conda("conda-forge", make_conda_package("cmake", "3.28"))
    write_files(tmp_path / "a", {"setup.py": "subprocess.run(['cmake', '..'])"})
    assert "cmake" in get_wheel_versions(lock('a = { path = "a" }'))
    assert "cmake" not in get_wheel_versions(
        lock('a = { path = "a" }', f'{CUDA_RECIPE}[dependencies]\nconda = ["cmake <4"]')
    )


def test_rules_about_a_project_go_by_the_version_in_its_source(lock, mirror, tmp_path):
    write_files(tmp_path / "old", {"setup.py": make_setup_script("pytorch3d", "0.7.3")})
    with pytest.raises(RefusedError, match=r"forces C\+\+14"):
        lock('mine = { path = "old" }')


def test_a_checkout_whose_requirements_change_makes_the_lock_stale(lock, tmp_path):
    write_files(tmp_path / "a", {"setup.py": make_setup_script("a")})
    locked, recipe = lock('a = { path = "a" }'), read_recipe(tmp_path / "provision.toml")
    write_files(tmp_path / "a", {"setup.py": make_setup_script("a") + "# a comment\n"})
    assert find_changed_checkouts(recipe, locked) == []
    write_files(tmp_path / "a", {"setup.py": make_setup_script("a", requires=["six"])})
    assert find_changed_checkouts(recipe, locked) == ["a"]


@pytest.mark.parametrize(
    ("table", "error", "named"),
    [
        ('a = { path = "nowhere" }', InputError, "nowhere`, does not exist"),
        ('a = { path = "a/setup.py" }', InputError, "is not a directory"),
        ('a = { path = "." }', InputError, "neither `setup.py`"),
        ('a = { path = "a", subdirectory = "ops" }', InputError, "no directory `ops`"),
        ('a = { git = "repository", rev = "v9" }', InputError, "no revision `v9`"),
        (f'a = {{ git = "repository", rev = "{"0" * 40}" }}', InputError, "no revision `0000"),
        ('a = { git = "nowhere" }', InputError, "`nowhere` does not exist"),
        ('a = { path = "a" }\nb = { path = "b", requires = ["a"] }', InputError, "cycle: `a` -> `b` -> `a`"),
        ('a = { path = "a" }\nb = { path = "b" }\nc = { path = "b" }', InputError, "both the project `b`"),
        ('a = { path = "a", requires = ["b>1"] }\nb = { path = "b" }', RefusedError, "requires `b>1`"),
        ('c = { path = "c" }', InputError, "requires `d` from a URL"),
        ('six = "1.17"', RefusedError, "no sdist of `six"),
        ('unheard-of = "*"', RefusedError, "no sdist of `unheard-of`"),
    ],
)
def test_bad_sources_are_reported(lock, tmp_path, table, error, named):
    for name, requires in (("a", ["b"]), ("b", []), ("c", ["d @ https://example.org/d.zip"])):
        write_files(tmp_path / name, {"setup.py": make_setup_script(name, requires=requires)})
    commit_files(tmp_path / "repository", {"setup.py": make_setup_script("a")})
    with pytest.raises(error) as refusal:
        lock(table)
    assert named in refusal.value.message


def test_a_project_with_an_invalid_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="`my ops/1`, which is not a package name"):
        read_project(write_files(tmp_path, {"setup.py": make_setup_script("my ops/1")}))


def test_a_source_that_needs_torch_is_refused_without_it(lock, tmp_path):
    write_files(tmp_path / "a", {"setup.py": make_setup_script("a")})
    with pytest.raises(RefusedError, match="`a` needs torch"):
        lock('a = { path = "a" }', CUDA_RECIPE)


def test_a_missing_submodule_is_reported(lock, tmp_path):
    repository = tmp_path / "repository"
    commit_files(
        repository,
        {"setup.py": make_setup_script("a"), ".gitmodules": '[submodule "glm"]\npath = deps/glm\nurl = ../gone\n'},
    )
    subprocess.run(
        ["git", "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},deps/glm"], cwd=repository, check=True
    )
    (repository / "deps/glm").mkdir(parents=True)
    commit_files(repository, {})
    with pytest.raises(InputError, match="submodule `deps/glm`"):
        lock('a = { git = "repository" }')


@pytest.mark.parametrize("fault", ["wrong-bytes", "html", "truncate", 500, "stall-body"])
def test_a_bad_download_is_reported_and_not_cached(lock, mirror, monkeypatch, fault):
    monkeypatch.setattr("provision.utils.network.MAX_ATTEMPTS", 1)
    monkeypatch.setenv("PROVISION_STALL_SECONDS", "1")
    mirror.add_wheels("pypi", make_sdist("ops", "1.0", {"setup.py": ""}))
    mirror.fail(r"ops-1\.0\.tar\.gz", fault)
    with pytest.raises(ResourceError, match=r"ops-1\.0\.tar\.gz"):
        lock('ops = "1.0"')
    assert not list(get_cache_root().glob("sources/sdist/*/*"))


def test_a_passing_fault_is_retried_with_the_indexes_login(lock, mirror, use_mirror):
    mirror.add_wheels("pypi", make_sdist("ops", "1.0", {"setup.py": ""}))
    mirror.login = ("user", "p@ss")
    use_mirror(mirror)
    mirror.fail(r"ops-1\.0\.tar\.gz", 429, times=1)
    assert get_pins(lock('ops = "1.0"'))["ops"].version == "1.0"


def test_a_name_that_is_tied_to_an_index_is_looked_up_nowhere_else(lock, mirror):
    mirror.add_wheels("corp", make_sdist("inhouse", "1.0", {"setup.py": ""}))
    index = f'{{ corp = {{ url = "{mirror.index_url("corp")}", packages = ["inhouse"] }} }}'
    locked = lock('inhouse = "*"', f"{CUDA_RECIPE}[dependencies]\nindexes = {index}\n")
    assert get_pins(locked)["inhouse"].sdist.index == "corp"
    assert not mirror.get_requested_paths("/pypi/inhouse")


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "BASE = ['six']\nsetup(name='My_Ops', install_requires=BASE + ['numpy>=1'])"},
        {"setup.py": "\ufeffsetuptools.setup(name='my.ops', install_requires=('six', 'numpy >= 1'))\r\n"},
        {
            "setup.py": "setup(name='my-ops', install_requires=read('requirements.txt'))",
            "requirements.txt": "six # why\r\n\r\nnumpy>=1",
        },
        {"setup.py": "", "setup.cfg": "[metadata]\nname = my-ops\n[options]\ninstall_requires =\n  six\n  numpy>=1\n"},
        {"pyproject.toml": '[project]\nname = "my-ops"\ndependencies = ["six", "numpy>=1"]'},
        {"setup.py": "", "PKG-INFO": "Name: my-ops\n", "x.egg-info/requires.txt": "six\nnumpy>=1\n[test]\npytest\n"},
    ],
)
def test_each_way_to_declare_requirements(tmp_path, files):
    project = read_project(write_files(tmp_path, files))
    assert (project.name, project.requires) == ("my-ops", ("numpy>=1", "six"))
