"""`create` and `build` with extensions that need no compiler, on the fake stack."""

import json
import os
import shutil
import time
from contextlib import ExitStack

import pytest

from provision.api import build, cache_info, create, prune_caches
from provision.api._install import CreateOptions, install_environment
from provision.build import cache
from provision.build.inspection import list_top_level_modules
from provision.build.installed import check_extensions, list_installed_wheels
from provision.build.request import BuildRequest
from provision.cli.app import run_app
from provision.environment.model import open_environment
from provision.environment.prefix import lock_prefix, mark_dirty
from provision.lock.file import read_lock
from provision.recipe.parse import read_recipe
from provision.utils.cache_paths import get_cache_root
from provision.utils.errors import InputError, RefusedError, ResourceError
from tests.support.archives import make_sdist, make_wheel
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import (
    EventRecorder,
    commit_files,
    make_pure_project,
    read_files,
    read_module_value,
    run_git,
    write_files,
)


class Project:
    def __init__(self, directory):
        self.directory, self.prefix, self.recipe = directory, directory / "env", directory / "provision.toml"
        self.events = EventRecorder()

    def create(self, extensions=None, extra_text="", *, prefix=None, gpus=("9.0",), **options):
        """Returns the names of what was built."""
        if extensions is not None:
            self.recipe.write_text(f"{CUDA_RECIPE}{extra_text}\n[extensions]\n{extensions}")
        self.events.clear()
        create(self.recipe, prefix=prefix or self.prefix, gpus=gpus, verify=False, listener=self.events, **options)
        return EventRecorder(self.events).pop_built_names()

    def read_value(self, module):
        return read_module_value(open_environment(self.prefix).prefix, module)


@pytest.fixture
def project(tmp_path, mirror):
    return Project(tmp_path)


def test_each_kind_of_source_is_built_once_and_shared(project, mirror, tmp_path):
    mirror.add_wheels(
        "pypi", make_sdist("top", "1.0", make_pure_project("top", "from middle import VALUE", requires=["middle"]))
    )
    commit_files(tmp_path / "library", {"seven.txt": "7"})
    middle = make_pure_project(
        "middle", "from base import VALUE", requires=["base"], hook="assert open('../deps/seven.txt').read() == '7'"
    )
    commit_files(tmp_path / "repository", {f"ops/{name}": text for name, text in middle.items()})
    run_git(tmp_path / "repository", "submodule", "--quiet", "add", "../library", "deps")
    commit_files(tmp_path / "repository", {})
    before = read_files(
        write_files(tmp_path / "base", make_pure_project("base", "VALUE = 7", hook="open('litter', 'w')"))
    )
    table = 'top = "1.0"\nmiddle = { git = "repository", subdirectory = "ops" }\nbase = { path = "base" }'
    assert project.create(table) == ["base", "middle", "top"]
    assert project.read_value("top") == "7"
    assert read_files(tmp_path / "base") == before
    shutil.rmtree(get_cache_root() / "sources")
    assert project.create(prefix=tmp_path / "other", offline=True) == []
    assert read_module_value(tmp_path / "other", "top") == "7"


def test_an_edit_rebuilds_only_its_own_checkout(project, tmp_path):
    write_files(tmp_path / "a", make_pure_project("a", requires=["b"]))
    write_files(tmp_path / "b", make_pure_project("b") | {"b/old.py": "VALUE = 0"})
    project.create('a = { path = "a" }\nb = { path = "b" }')
    assert not create(project.recipe, prefix=project.prefix, verify=False).changed
    write_files(tmp_path / "b", {"b/__init__.py": "VALUE = 2"})
    (tmp_path / "b/b/old.py").unlink()
    assert project.create() == ["b"]
    assert (project.read_value("b"), project.read_value("b.old")) == ("2", None)


def test_an_extension_that_another_imports_through_a_wheel_comes_first(project, mirror, tmp_path):
    mirror.add_wheels("pypi", make_wheel("conf", "1", {"conf.py": "from zed import VALUE"}, requires=["zed"]))
    write_files(tmp_path / "app", make_pure_project("app", "from conf import VALUE", requires=["conf"]))
    write_files(tmp_path / "zed", make_pure_project("zed"))
    assert project.create('app = { path = "app" }\nzed = { path = "zed" }') == ["zed", "app"]


def test_a_failed_build_leaves_a_usable_environment_and_the_next_create_goes_on(project, tmp_path):
    write_files(tmp_path / "a", make_pure_project("a"))
    noise = "print('noise\\n' * 1000); print('k.cu(3): error: identifier \"x\" is undefined'); exit(1)"
    write_files(tmp_path / "b", make_pure_project("b", requires=["a"], hook=noise))
    with pytest.raises(RefusedError) as failure:
        project.create('a = { path = "a" }\nb = { path = "b" }')
    _, error, log = failure.value.message.splitlines()
    assert 'identifier "x" is undefined' in error
    assert project.read_value("a") == "1"
    with open(log.removeprefix("  full log: ")) as file:
        assert file.read().count("noise") == 1000
    write_files(tmp_path / "b", {"hook.py": ""})
    assert project.create() == ["b"]


def test_an_empty_submodule_above_the_project_is_reported(project, tmp_path):
    files = {f"ops/{name}": text for name, text in make_pure_project("a", hook="open('../deps/fmt/format.h')").items()}
    commit_files(tmp_path / "checkout", files | {".gitmodules": '[submodule "fmt"]\n\tpath = deps/fmt\n'})
    with pytest.raises(RefusedError) as failure:
        project.create('a = { path = "checkout/ops" }')
    assert "submodule `deps/fmt` is empty" in failure.value.hint


def test_a_failed_build_names_the_cause(project, tmp_path):
    text = (
        "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 12 are not supported!"
    )
    write_files(tmp_path / "a", make_pure_project("a", hook=f"print({text!r}); exit(1)"))
    with pytest.raises(RefusedError) as failure:
        project.create('a = { path = "a" }')
    assert "gcc" in failure.value.hint


def test_a_package_that_does_not_import_keeps_the_old_one_and_is_not_built_twice(project, mirror, tmp_path):
    mirror.add_wheels("pypi", make_wheel("undeclared", "1"))
    write_files(tmp_path / "a", make_pure_project("a"))
    project.create('a = { path = "a" }')
    write_files(tmp_path / "a", {"a/__init__.py": "import undeclared\nVALUE = 2"})
    with pytest.raises(RefusedError, match="does not import") as failure:
        project.create()
    assert "`undeclared`" in failure.value.hint
    assert project.read_value("a") == "1"
    assert project.create('a = { path = "a", requires = ["undeclared"] }') == []
    assert project.read_value("a") == "2"


def test_nothing_built_for_another_stack_outlives_a_failed_build(project, tmp_path):
    write_files(tmp_path / "a", make_pure_project("a", hook="assert os.environ['CUDAARCHS'] == '90'"))
    project.create('a = { path = "a" }')
    with pytest.raises(RefusedError):
        project.create(gpus=["8.6"])
    assert project.read_value("a") is None


def test_an_extension_is_removed_or_gives_way_to_a_wheel(project, tmp_path):
    write_files(tmp_path / "a", make_pure_project("a"))
    write_files(tmp_path / "six", make_pure_project("six"))
    project.create('a = { path = "a" }\nsix = { path = "six" }')
    project.create("", '[dependencies]\npypi = ["six"]')
    site = open_environment(project.prefix).site_packages
    assert not list(site.glob("a")) + list(site.glob("a-*"))
    assert "1.17.0" in (site / "six/__init__.py").read_text()


def test_a_create_with_nothing_to_do_waits_before_it_compares_checkouts(project, tmp_path):
    write_files(tmp_path / "a", make_pure_project("a"))
    project.create('a = { path = "a" }')
    with ExitStack() as other_process:
        other_process.enter_context(lock_prefix(project.prefix, print))

        def fail_during_change(event):
            if "waiting for another process" in getattr(event, "text", ""):
                mark_dirty(project.prefix)
                other_process.close()

        created = create(project.recipe, prefix=project.prefix, verify=False, listener=fail_during_change)
    assert created.ok
    assert created.changed
    assert project.read_value("a") == "1"


def test_the_trial_link_of_a_killed_install_is_swept_and_a_users_file_is_not(project):
    project.create("")
    mark_dirty(project.prefix)
    (project.prefix / "symtest_c6f8f1d5-5da7-4432-85e9-0914ed6593a0").symlink_to("./")
    (project.prefix / "symtest_notes").write_text("mine")
    project.create()
    assert [path.name for path in project.prefix.glob("symtest_*")] == ["symtest_notes"]


def test_kernels_must_be_compiled_now_or_at_first_use(project, tmp_path):
    write_files(tmp_path / "a", make_pure_project("a") | {"a/kernel.cu": "", "examples/demo.cu": ""})
    with pytest.raises(RefusedError, match="has CUDA sources"):
        project.create('a = { path = "a" }')
    write_files(tmp_path / "a", {"a/jit.py": "from torch.utils.cpp_extension import load"})
    (check,) = build(tmp_path / "a", project.prefix).checks
    assert "compiles its kernels at first use" in check.detail
    (tmp_path / "a/a/kernel.cu").unlink()
    assert project.create() == ["a"]


@pytest.mark.parametrize("editable", [False, True])
@pytest.mark.parametrize("name", ["benchmark_ops", "external_ops", "example"])
def test_a_package_named_like_a_side_directory_is_inspected_too(project, tmp_path, name, editable):
    project.create("")
    checkout = write_files(tmp_path / "checkout", make_pure_project(name, "import absent"))
    with pytest.raises(RefusedError, match="does not import"):
        build(checkout, project.prefix, editable=editable)
    write_files(checkout, {f"{name}/__init__.py": "", f"{name}/kernel.cu": ""})
    with pytest.raises(RefusedError, match="has CUDA sources"):
        build(checkout, project.prefix, editable=editable)


@pytest.mark.parametrize(
    ("files", "modules"),
    [
        (["ops/__init__.py", "tests/test_ops.py", "benchmarks/run.py", "libops.so"], ["ops"]),
        (["ops/__init__.py", "bench_kernels.py"], ["bench_kernels", "ops"]),
        (["ops/__init__.py", "example.cpython-312-x86_64-linux-gnu.so"], ["example", "ops"]),
        (["tools/__init__.py"], ["tools"]),
    ],
)
def test_which_modules_are_imported(files, modules):
    assert list_top_level_modules(BuildRequest(name="ops", source="", tree=None, known=None), files) == modules


def test_a_setup_script_sees_the_chosen_gpus_and_downloads_no_binary(project, mirror, tmp_path):
    names = "is_available = device_count = current_device = get_device_properties = get_device_name"
    torch = {"torch/__init__.py": "from . import cuda", "torch/cuda.py": f"{names} = get_device_capability = bool"}
    torch["torch/version.py"] = "cuda = '12.8'"
    mirror.remove_packages(r"/torch-2\.9\.1-")
    mirror.add_wheels("pypi", make_wheel("torch", "2.9.1", torch))
    hook = """\
import torch
assert torch.cuda.is_available() and torch.cuda.get_device_capability(1) == (9, 0)
assert os.environ["FORCE_CUDA"] == "1" and os.environ["MY_FORCE_BUILD"] == "TRUE"
"""
    files = make_pure_project("a", hook=hook) | {"setup.py": "import torch\nos.getenv('MY_FORCE_BUILD')"}
    write_files(tmp_path / "a", files)
    assert project.create('a = { path = "a" }', 'torch = "2.9"', gpus=["8.6", "9.0"]) == ["a"]


def test_the_shells_compiler_flags_do_not_reach_a_build(project, tmp_path, monkeypatch):
    for name in ("CFLAGS", "NVCC_PREPEND_FLAGS", "PYTHONPATH"):
        monkeypatch.setenv(name, "from-the-shell")
    hook = "assert 'from-the-shell' not in str(dict(os.environ)) and os.environ['GIVEN'] == '$(x) \"y\"'"
    write_files(tmp_path / "a", make_pure_project("a", hook=hook))
    assert project.create("""a = { path = "a", env = { GIVEN = '$(x) "y"' } }""") == ["a"]


def test_a_cached_wheel_or_source_that_was_changed_is_not_used(project, mirror, tmp_path):
    mirror.add_wheels("pypi", make_sdist("a", "1.0", make_pure_project("a")))
    project.create('a = "1.0"')
    for path in (*get_cache_root().glob("built-wheels/*/*.whl"), *get_cache_root().glob("sources/sdist/*/*")):
        path.write_bytes(b"changed")
    assert project.create(prefix=tmp_path / "second") == ["a"]
    mirror.add_wheels("pypi", make_sdist("a", "1.0", make_pure_project("a", "VALUE = 'replaced'")))
    shutil.rmtree(cache.get_wheel_cache_directory())
    shutil.rmtree(get_cache_root() / "sources")
    with pytest.raises(ResourceError, match=r"`a-1\.0\.tar\.gz` has the sha256"):
        project.create(prefix=tmp_path / "third")


def test_an_edited_extension_is_found_and_repaired_without_the_cache(project, tmp_path):
    write_files(tmp_path / "a", make_pure_project("a"))
    project.create('a = { path = "a" }')
    environment = open_environment(project.prefix)
    assert [check.status for check in check_extensions(environment)] == ["passed"]
    (environment.site_packages / "a/__init__.py").write_text("VALUE = 'edited'")
    assert [check.status for check in check_extensions(environment)] == ["failed"]
    shutil.rmtree(cache.get_wheel_cache_directory())
    assert project.create() == []
    assert project.read_value("a") == "1"


def test_packed_wheels_need_no_source(project, mirror, tmp_path):
    mirror.add_wheels("pypi", make_sdist("a", "1.0", make_pure_project("a")))
    write_files(tmp_path / "b", make_pure_project("b", "VALUE = 2"))
    project.create('a = "1.0"\nb = { path = "b" }')
    files = {path.name: path for path in list_installed_wheels(open_environment(project.prefix))}
    for gone in (tmp_path / "b", cache.get_wheel_cache_directory(), get_cache_root() / "sources"):
        shutil.rmtree(gone)
    recipe, events = read_recipe(project.recipe), EventRecorder()
    create_options = CreateOptions(
        recipe=recipe, prefix=tmp_path / "far", gpus=("9.0",), offline=True, verify=False, files=files
    )
    install_environment(create_options, read_lock(recipe.lock_path), events)
    assert events.pop_built_names() == []
    assert read_module_value(create_options.prefix, "b") == "2"
    assert not create(project.recipe, prefix=create_options.prefix, verify=False).changed


def test_what_build_installed_stays_until_the_stack_changes(project, tmp_path):
    project.create("")
    checkout = write_files(tmp_path / "my checkout \u00e9", make_pure_project("mine"))
    assert [build(checkout, project.prefix).cached for _ in range(2)] == [False, True]
    project.create("", '[dependencies]\npypi = ["six"]')
    assert project.read_value("mine") == "1"
    project.create(gpus=["8.6"])
    assert project.read_value("mine") is None
    assert "removed mine" in project.events.join_notices()


def test_build_follows_the_recipes_entry_and_can_write_only_a_wheel(project, tmp_path, capsys):
    write_files(tmp_path / "a", make_pure_project("a", hook="os.environ['NEEDED']"))
    project.create('a = { path = "a", env = { NEEDED = "1" } }')
    write_files(tmp_path / "a", {"a/__init__.py": "VALUE = 2"})
    command = ["build", str(tmp_path / "a"), "--prefix", str(project.prefix)]
    assert run_app([*command, "--wheel", str(tmp_path / "out"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["wheel"] == str(next((tmp_path / "out").iterdir()))
    assert project.read_value("a") == "1"
    assert run_app(command) == 0
    assert project.read_value("a") == "2"
    assert not create(project.recipe, prefix=project.prefix, verify=False).changed


def test_bad_uses_of_build(project, tmp_path):
    write_files(tmp_path / "six", make_pure_project("six"))
    with pytest.raises(InputError, match="no environment"):
        build(tmp_path / "six", project.prefix)
    assert not project.prefix.exists()
    project.create("", '[dependencies]\npypi = ["six"]')
    with pytest.raises(RefusedError, match="already installs `six`"):
        build(tmp_path / "six", project.prefix)
    with pytest.raises(InputError, match="does not exist"):
        build(tmp_path / "nowhere", project.prefix)
    assert run_app(["build", "--env", "NO_VALUE"]) == 2


def test_prune_keeps_what_is_recent_or_in_an_environment(project, tmp_path):
    for name in "ab":
        write_files(tmp_path / name, make_pure_project(name))
    project.create('a = { path = "a" }\nb = { path = "b" }', '[dependencies]\npypi = ["six"]')
    project.create('b = { path = "b" }', '[dependencies]\npypi = ["six"]')
    old = next(wheel for wheel in cache.list_cached_wheels() if wheel.name == "a")
    os.utime(old.path.parent, (time.time() - 40 * 86400,) * 2)
    prune_caches()
    assert [built_wheel.file for built_wheel in cache_info().built_wheels] == ["b-1.0-py3-none-any.whl"]
    prune_caches(0)
    assert list(get_cache_root().glob("conda/python-*/"))
    assert list(get_cache_root().glob("uv/archive*/*/six"))
    shutil.rmtree(project.prefix)
    prune_caches(0)
    assert not [
        *get_cache_root().glob("conda/*/"),
        *get_cache_root().glob("uv/archive*/*/six"),
        *get_cache_root().glob("builds/*/"),
    ]
    assert project.create() == ["b"]
