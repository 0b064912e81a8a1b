"""`patches`: applied to the private copy, and part of the cache key."""

from pathlib import Path

import pytest

from provision import api
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import make_pure_project, read_module_value, write_files

PATCH = "--- a/mine/__init__.py\n+++ b/mine/__init__.py\n@@ -1 +1 @@\n-VALUE = 1\n+VALUE = {}\n"


@pytest.fixture(autouse=True)
def patched_project(project):
    write_files(Path("mine"), make_pure_project("mine", "VALUE = 1\n"))
    Path("fix.diff").write_text(PATCH.format(2))
    project.recipe.write_text(CUDA_RECIPE + '[extensions]\nmine = { path = "mine", patches = ["fix.diff"] }')


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_changed_patch_rebuilds_and_the_checkout_is_unchanged(project, encoding, newline):
    project.create()
    assert read_module_value(project.prefix, "mine") == "2"
    Path("fix.diff").write_text(PATCH.format(3).rstrip(), encoding, newline=newline)
    project.create()
    assert read_module_value(project.prefix, "mine") == "3"
    assert api.build("mine", project.prefix).cached
    assert Path("mine/mine/__init__.py").read_text() == "VALUE = 1\n"


def test_a_patch_that_does_not_apply_is_reported(project):
    Path("fix.diff").write_text(PATCH.replace("-VALUE = 1", "-OTHER = 1"))
    with pytest.raises(api.InputError, match=r"fix\.diff` does not apply"):
        project.create()


def test_a_pack_installs_without_the_patch_file(project, tmp_path):
    api.pack(output="env.pack", gpus=["9.0"])
    Path("fix.diff").unlink()
    api.create_from_pack("env.pack", prefix=tmp_path / "other", verify=False)
    assert read_module_value(tmp_path / "other", "mine") == "2"
