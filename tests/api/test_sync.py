"""`run` in a project's own environment."""

from pathlib import Path

import pytest

from provision import api
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import make_pure_project, write_files

HAS_SIX = ("python", "-c", "import importlib.util; print(bool(importlib.util.find_spec('six')))")


@pytest.fixture
def created(project):
    return api.create(gpus=["9.0"], verify=False)


def test_run_finds_the_environment_from_a_subdirectory(created, provision, tmp_path):
    (directory := tmp_path / "build/debug").mkdir(parents=True)
    result = provision("run", "sh", "-c", 'echo "$PROVISION_ENV $PWD"', cwd=directory)
    assert result.stdout == f"{created.prefix} {directory}\n"


def test_run_installs_a_changed_recipe_first_unless_told_not_to(created, project, provision):
    project.write(pypi=["six"])
    assert provision("run", "--no-sync", *HAS_SIX).stdout == "False\n"
    assert provision("run", "--prefix", created.prefix, *HAS_SIX).stdout == "False\n"
    assert provision("run", *HAS_SIX).stdout == "True\n"
    assert provision("run", *HAS_SIX).stderr == ""


def test_run_rebuilds_an_editable_extension_after_a_native_edit(project, provision, tmp_path):
    hook = f"open({str(tmp_path / 'builds')!r}, 'a').write('.')"
    write_files(Path("mine"), make_pure_project("mine", hook=hook) | {"kernel.h": "// first"})
    project.recipe.write_text(CUDA_RECIPE + '[extensions]\nmine = { path = "mine", editable = true }')
    api.create(gpus=["9.0"], verify=False)
    Path("mine/mine/__init__.py").write_text("VALUE = 2")
    assert provision("run", "true").returncode == 0
    assert Path("builds").read_text() == "."
    Path("mine/kernel.h").write_text("// second")
    assert provision("run", "true").returncode == 0
    assert Path("builds").read_text() == ".."


def test_run_does_not_start_the_program_if_the_update_fails(created, project, provision):
    project.write(pypi=["no-such-package"])
    result = provision("run", "echo", "started")
    assert (result.returncode, result.stdout) == (1, "")
