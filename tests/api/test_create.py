"""`create` and `remove`, with real rattler and uv on the fake stack."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from provision import api
from provision.environment.model import open_environment
from provision.lock.file import read_lock
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_wheel
from tests.support.environments import hash_environment_files
from tests.support.fake_stack import CUDA_RECIPE, PYTHON, TORCH_RECIPE

OPEN_RECIPE = f'[stack]\npython = "{PYTHON}"\n'


def test_the_view_takes_libraries_from_torch_wheels_and_the_runtime_from_conda(project):
    project.write(TORCH_RECIPE + 'cuda-libraries = ["npp"]\n')
    project.create()
    home = project.prefix / "cuda"
    assert (home / "lib64/libcublas.so").resolve() == project.site / "nvidia/cublas/lib/libcublas.so.12"
    assert (home / "include/cublas_v2.h").read_text() == "// wheel for 12.8\n"
    assert (home / "include/cuda_runtime_api.h").read_text() == "#define CUDART_VERSION 12080\n"
    assert (home / "lib/libnpps.so").resolve().is_relative_to(project.prefix / "targets")
    assert "libcublas" not in project.read_pins()
    assert all(path.exists() for path in home.rglob("*"))


def test_with_another_minor_than_torchs_all_headers_come_from_conda(project):
    project.write(f'{OPEN_RECIPE}cuda = "12.6"\ntorch = "2.9.1+cu128"\n')
    project.create()
    assert (project.prefix / "cuda/include/cublas_v2.h").read_text() == "12.6.85"
    assert (project.prefix / "cuda/include/cudnn.h").read_text() == "// wheel for 12.8\n"


def test_a_second_create_does_nothing_and_claims_no_proof(project, mirror):
    project.create()
    mirror.requests.clear()
    second_result = project.create()
    assert (second_result.ok, second_result.changed, second_result.ran_on_gpu) == (True, False, False)
    assert [check.status for check in second_result.checks] == ["skipped"]
    assert not project.events
    assert not mirror.requests


def test_it_works_inside_a_notebooks_event_loop(project):
    async def get_result_field():
        return project.create()

    assert asyncio.run(get_result_field()).changed


def test_an_unverified_environment_is_verified_on_request(project):
    project.create()
    verified = project.create(verify=True)  # the stand-in nvcc compiles nothing
    assert not verified.ok
    assert "does not compile" in verified.checks[0].detail
    assert not project.create(verify=True).ok


def test_a_change_touches_only_what_differs_and_ends_like_a_clean_install(project, tmp_path):
    project.write(pypi=["six==1.16.0", "numpy"])
    project.create()
    unchanged_files = [project.prefix / "bin/nvcc", project.site / "numpy/__init__.py"]
    before = [path.stat().st_ctime_ns for path in unchanged_files]
    project.write(CUDA_RECIPE + 'cuda-libraries = ["cufft"]\n', pypi=["six==1.17.0", "numpy"])
    project.create()
    assert [path.stat().st_ctime_ns for path in unchanged_files] == before
    assert (project.prefix / "cuda/include/cufft.h").exists()
    project.write(pypi=["six==1.17.0"])
    project.create()
    project.create(prefix=tmp_path / "clean")
    assert hash_environment_files(project.prefix) == hash_environment_files(tmp_path / "clean")


def test_a_package_moves_between_pypi_and_conda(project, mirror):
    metadata = "Metadata-Version: 2.1\nName: six\nVersion: 1.17.0\n"
    files = {"site-packages/six/__init__.py": "# conda", "site-packages/six-1.17.0.dist-info/METADATA": metadata}
    six = make_conda_package("six", "1.17.0", files, subdir="noarch", noarch="python", depends=["python"])
    mirror.add_conda("conda-forge", six)
    for dependencies in ({"pypi": ["six==1.16.0"]}, {"conda": ["six"]}, {"pypi": ["six==1.16.0"]}):
        project.write(**dependencies)
        project.create()
        assert len(list(project.site.glob("six-*"))) == 1
        assert ((project.site / "six/__init__.py").read_text() == "# conda") == ("conda" in dependencies)


def test_a_file_that_two_wheels_share_survives_the_removal_of_one(project, mirror):
    mirror.add_wheels(
        "pypi", *(make_wheel(name, "1", {"shared/__init__.py": "", f"shared/{name}.py": ""}) for name in "ab")
    )
    project.write(pypi=["a", "b"])
    project.create()
    project.write(pypi=["a"])
    project.create()
    assert sorted(os.listdir(project.site / "shared")) == ["__init__.py", "a.py"]


def test_gpus_come_from_the_option_then_memory_then_the_recipe_then_the_machine(project, machine):
    machine("570.86", "7.5")

    def get_built_architectures(**options):
        project.create(**options)
        return open_environment(project.prefix).get_variables()["TORCH_CUDA_ARCH_LIST"]

    assert get_built_architectures(gpus=[]) == "7.5"
    assert get_built_architectures(gpus=["sm_86", "9.0"]) == "8.6;9.0"
    assert get_built_architectures(gpus=[]) == "7.5;8.6;9.0"
    project.write(CUDA_RECIPE + '[target]\ngpus = ["8.0"]\n')
    assert get_built_architectures(gpus=[]) == "7.5;8.0"


def test_with_no_gpu_at_all_it_says_how_to_narrow(project):
    created = project.create(gpus=[])
    assert len(created.stack.architectures) > 8
    assert "`--gpu ARCH`" in project.events.join_notices()


def test_a_first_lock_fits_the_machine_and_later_ones_keep_its_assumptions(project, machine):
    project.write(OPEN_RECIPE + 'cuda = ">=12.6,<12.9"\n')
    machine("550.54", "8.6")
    project.create(gpus=[])
    assumed = read_lock(project.lock).assumed
    assert (assumed.driver, assumed.gpus) == ("550.54", ("8.6",))
    machine("590.10", "9.0")
    api.lock()
    assert read_lock(project.lock).assumed == assumed
    api.lock(upgrade=True)
    assert read_lock(project.lock).assumed.driver == "590.10"


@pytest.mark.parametrize(
    ("driver", "gpu", "kind"), [("550.54", "8.6", "driver-too-old"), ("580.65", "7.0", "arch-unsupported-by-nvcc")]
)
def test_a_lock_that_the_machine_rules_out_is_refused_before_any_download(project, mirror, machine, driver, gpu, kind):
    project.write(OPEN_RECIPE + 'cuda = ">=12.8,<13.1"\n')
    api.lock()
    mirror.requests.clear()
    machine(driver, gpu)
    with pytest.raises(api.ConflictError) as refused:
        project.create(gpus=[])
    assert refused.value.conflicts[0].kind == kind
    assert "CUDA 12.9" in refused.value.hint
    assert not mirror.requests
    assert not project.prefix.exists()


def test_a_login_nodes_old_driver_does_not_count_against_another_gpu(project, machine):
    machine("470.82", "3.5")
    assert project.create(gpus=["9.0"]).stack.architectures == ("9.0",)


def test_a_builtin_is_resolved_again_for_this_machine_unless_locked(project, machine, monkeypatch, tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/roomy.toml").write_text(f'{OPEN_RECIPE}torch = "2.9"\n[target]\nplatforms = ["linux-64"]\n')
    monkeypatch.setattr("provision.recipe.find.get_builtin_directory", lambda: tmp_path / "recipes")
    api.lock("roomy")
    shipped = (tmp_path / "lockfiles/roomy.lock").read_bytes()
    machine("560.35", "6.1")
    project.recipe.unlink()
    with pytest.raises(api.ConflictError, match="no kernels"):
        api.create("roomy", prefix=project.prefix, verify=False, locked=True)
    assert api.create("roomy", prefix=project.prefix, verify=False).stack.torch_variant == "cu126"
    assert (tmp_path / "lockfiles/roomy.lock").read_bytes() == shipped
    second_result = api.create(prefix=project.prefix, verify=False)
    assert (second_result.recipe, second_result.changed) == ("roomy", False)


def test_locked_refuses_a_missing_or_stale_lock_and_writes_nothing(project):
    with pytest.raises(api.RefusedError, match="does not exist"):
        project.create(locked=True)
    project.create()
    written = project.lock.read_bytes()
    project.write(pypi=["six"])
    with pytest.raises(api.RefusedError, match="the recipe has changed"):
        project.create(locked=True)
    assert project.lock.read_bytes() == written


def test_offline_installs_from_the_cache_and_never_asks_the_network(project, mirror, tmp_path):
    project.write(TORCH_RECIPE)
    api.lock()
    mirror.requests.clear()
    with pytest.raises(api.ResourceError, match="the cache has no"):
        project.create(offline=True)
    assert not mirror.requests
    project.create()
    mirror.requests.clear()
    project.create(offline=True, prefix=tmp_path / "second")
    assert not mirror.requests
    assert hash_environment_files(tmp_path / "second") == hash_environment_files(project.prefix)


def test_offline_takes_a_copied_cache_but_no_damaged_package(project, mirror, tmp_path, monkeypatch):
    project.write(TORCH_RECIPE)
    project.create()
    subprocess.run(["cp", "-r", os.environ["PROVISION_CACHE_DIR"], tmp_path / "copy"], check=True)
    shutil.rmtree(os.environ["PROVISION_CACHE_DIR"])
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "copy"))
    mirror.requests.clear()
    project.create(offline=True, prefix=tmp_path / "second")
    assert hash_environment_files(tmp_path / "second") == hash_environment_files(project.prefix)
    next((tmp_path / "copy").rglob("cuda-cudart-dev_linux-64-*/**/cuda.h")).write_text("edited")
    with pytest.raises(api.ResourceError, match="cached copy of cuda-cudart-dev_linux-64 is damaged"):
        project.create(offline=True, prefix=tmp_path / "third")
    assert not mirror.requests


def test_a_mirrors_other_torch_is_refused(project, mirror):
    mirror.remove_packages("pypi/files/torch-")
    mirror.add_wheels("pypi", fake_stack.make_torch_wheel("2.9.1", "12.6", "py3-none-any", libraries=False))
    project.write(TORCH_RECIPE)
    with pytest.raises(api.ConflictError, match=r"built with CUDA 12\.6"):
        project.create()
    with pytest.raises(api.RefusedError, match="incomplete"):
        open_environment(project.prefix)


def test_a_post_link_script_is_not_run_and_that_is_said(project, mirror, tmp_path):
    files = {"bin/.eager-post-link.sh": f"#!/bin/sh\ntouch {tmp_path}/ran\n"}
    mirror.add_conda("conda-forge", make_conda_package("eager", "1", files))
    project.write(conda=["eager"])
    project.create()
    assert "post-link script of eager" in project.events.join_notices()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", [["create", "--no-verify"], ["remove"]])
def test_a_directory_with_other_files_is_refused_and_untouched(project, provision, command):
    (project.prefix / "bin").mkdir(parents=True)
    (project.prefix / "bin/mine").write_text("precious")
    result = provision(*command, "--prefix", project.prefix)
    assert result.returncode == 2
    assert "did not create" in result.stderr
    assert [path.name for path in project.prefix.rglob("*")] == ["bin", "mine"]


@pytest.mark.parametrize(
    ("name", "cause"), [("a b", "a space"), ("a$b", "'$'"), ("it's", '"\'"'), ("a\nb", "\\n"), ("x" * 200, "limit")]
)
def test_a_prefix_that_compilers_cannot_use_is_refused_before_any_change(project, tmp_path, name, cause):
    with pytest.raises(api.InputError) as refused:
        project.create(prefix=tmp_path / name)
    assert cause in refused.value.message
    assert os.listdir(tmp_path) == ["provision.toml"]


def test_a_moved_environment_is_refused_and_then_rebuilt_at_its_new_path(project, tmp_path, provision):
    project.create()
    expected, moved = hash_environment_files(project.prefix), project.prefix.rename(tmp_path / "moved")
    refused = provision("run", "--prefix", moved, "--", "true")
    assert refused.returncode == 1
    assert "was moved" in refused.stderr
    assert subprocess.run(["sh", "-c", f". {moved}/activate.sh"], capture_output=True).returncode == 1
    project.create(prefix=moved)
    assert hash_environment_files(moved) == expected


def test_a_repair_keeps_what_the_user_added(project):
    project.create()
    added = [project.prefix / "notes.txt", project.prefix / "bin/mine", project.site / "local/__init__.py"]
    for path in added:
        path.parent.mkdir(exist_ok=True)
        path.write_text("precious")
    (project.prefix / "bin/nvcc").unlink()
    assert not api.verify(prefix=project.prefix).ok
    (later := project.prefix / "later.txt").write_text("precious")
    project.create()
    assert (project.prefix / "bin/nvcc").exists()
    assert all(path.read_text() == "precious" for path in (*added, later))


def test_remove_takes_what_pip_added_but_refuses_anything_else(project):
    project.create()
    shutil.unpack_archive(_encode_recipe(make_wheel("extra", "1"), project.directory), project.site, "zip")
    (project.prefix / "bin/mine").write_text("precious")
    before = hash_environment_files(project.prefix)
    with pytest.raises(api.InputError, match="bin/mine"):
        api.remove(prefix=project.prefix)
    assert hash_environment_files(project.prefix) == before
    assert open_environment(project.prefix)
    (project.prefix / "bin/mine").unlink()
    api.remove(prefix=project.prefix)
    assert not project.prefix.exists()
    assert project.lock.exists()


def test_a_cache_on_another_file_system(project, monkeypatch, tmp_path):
    project.write(TORCH_RECIPE)
    project.create(prefix=tmp_path / "linked")
    other_file_system = Path("/dev/shm", f"provision-test-{os.getpid()}")
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(other_file_system))
    try:
        project.create()
        project.create(prefix=tmp_path / "warm", offline=True)
    finally:
        shutil.rmtree(other_file_system)
    assert (
        hash_environment_files(project.prefix)
        == hash_environment_files(tmp_path / "warm")
        == hash_environment_files(tmp_path / "linked")
    )


def _encode_recipe(archive, directory):
    (directory / archive.file).write_bytes(archive.data)
    return directory / archive.file
