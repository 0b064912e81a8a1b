"""`create` restores the lock, and loses nothing that the user or pip put in a prefix."""

import shutil
import subprocess

import pytest
from uv import find_uv_bin

from provision import api
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_wheel
from tests.support.environments import hash_environment_files
from tests.support.projects import write_files


def run_pip(project, command, *arguments):
    python = project.prefix / "bin/python"
    subprocess.run([find_uv_bin(), "pip", command, "--quiet", "--no-cache", "--python", python, *arguments], check=True)


def read_backups(project):
    backups = (path for path in project.directory.glob("env.backup/*/**/*") if path.is_file())
    return {path.name: path.read_text() for path in backups}


@pytest.fixture
def tool_project(project, mirror):
    """Holds the command `greet`, which pip installed."""
    files = {"greeter.py": "import sys\ndef main(): print(sys.prefix)"}
    mirror.add_wheels("pypi", make_wheel("greeter", "1.0", files, scripts={"greet": "greeter:main"}))
    project.create()
    run_pip(project, "install", "greeter")
    return project


@pytest.mark.parametrize("failure", ["verify", "download"])
def test_a_repair_keeps_files_that_were_added_after_the_damage(project, mirror, failure):
    project.create()
    if failure == "verify":
        (project.prefix / "bin/nvcc").unlink()
        api.verify(prefix=project.prefix)
    else:
        project.write(fake_stack.CUDA_RECIPE.replace("12.8", "12.6"))
        mirror.fail(r"cuda-cudart-12\.6.*conda$", 404)
        with pytest.raises(api.ResourceError):
            project.create()
        mirror.clear_faults()
    files = {"bin/script": "precious", f"{project.site.relative_to(project.prefix)}/local/__init__.py": "precious"}
    write_files(project.prefix, files)
    assert project.create().ok
    assert {name: (project.prefix / name).read_text() for name in files} == files


@pytest.mark.parametrize("command", ["create", "verify-then-create", "edit-after-verify", "remove"])
def test_an_edited_file_is_backed_up_before_it_is_replaced(project, command):
    project.write(pypi=["six"])
    project.create()
    if command == "edit-after-verify":
        (project.prefix / "bin/nvcc").unlink()
        api.verify(prefix=project.prefix)
    (project.site / "six/__init__.py").write_text("edited")
    if command == "verify-then-create":
        api.verify(prefix=project.prefix)
    project.write(pypi=["six", "numpy"])
    api.remove(prefix=project.prefix, listener=project.events) if command == "remove" else project.create()
    assert read_backups(project) == {"__init__.py": "edited"}
    assert str(next(project.directory.glob("env.backup/*"))) in project.events.join_notices()


def test_a_users_file_that_a_new_package_overwrites_is_backed_up(project):
    project.create()
    write_files(project.site, {"six/__init__.py": "precious", "untouched.py": "precious"})
    project.write(pypi=["six"])
    project.create()
    assert read_backups(project) == {"__init__.py": "precious"}
    assert (project.site / "untouched.py").read_text() == "precious"


@pytest.mark.parametrize("command", [("uninstall", "six"), ("install", "numpy<2")])
def test_create_restores_what_pip_changed(project, command):
    project.write(pypi=["six", "numpy"])
    project.create()
    expected = hash_environment_files(project.prefix)
    run_pip(project, *command)
    assert project.create(locked=True).changed
    assert hash_environment_files(project.prefix) == expected
    assert not project.create(locked=True).changed


def test_a_python_change_names_the_pip_packages_and_leaves_no_broken_command(tool_project, mirror):
    mirror.add_conda("conda-forge", fake_stack.make_python_package("3.12.0"))
    tool_project.write('[stack]\npython = "3.12"\ncuda = "12.8"\n')
    tool_project.create()
    assert "pip install greeter==1.0`" in tool_project.events.join_notices()
    assert not (tool_project.prefix / "bin/greet").exists()
    assert "greeter.py" in read_backups(tool_project)


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_a_copy_never_uses_the_original_environment(tool_project, tmp_path, shell):
    copy = shutil.copytree(tool_project.prefix, tmp_path / "copy", symlinks=True)
    command = [shell, "-c", f". {copy}/activate.sh && greet"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    tool_project.create(prefix=copy)
    assert subprocess.check_output(command, text=True) == f"{copy}\n"


def test_conda_packages_with_different_versions_of_a_library_are_refused(project, mirror):
    library = "lib/libsqlite3.so.0"
    mirror.add_conda(
        "conda-forge",
        make_conda_package("sqlite", "3.32", {library: "old", "LICENSE": "old"}),
        make_conda_package("sqlite", "3.50", {"bin/sqlite3": "new", "LICENSE": "other"}),
        make_conda_package("libsqlite", "3.50", {library: "new", "LICENSE": "new"}),
    )
    project.write(conda=["sqlite <3.40", "libsqlite"])
    with pytest.raises(api.ConflictError) as error:
        project.create()
    assert error.value.conflicts[0].kind == "conda-file-conflict"
    project.write(conda=[error.value.hint.split('"')[1], "libsqlite"])
    project.create()
    assert (project.prefix / library).read_text() == "new"


def test_a_package_from_before_its_library_was_split_off_is_not_locked(project, mirror):
    mirror.add_conda(
        "conda-forge",
        make_conda_package("sqlite", "3.32", {"lib/libsqlite3.so": "old"}),
        make_conda_package("sqlite", "3.50", depends=["libsqlite 3.50"]),
        make_conda_package("libsqlite", "3.50", {"lib/libsqlite3.so": "new"}),
        make_conda_package("libsqlite", "3.54", {"lib/libsqlite3.so": "newest"}),
        make_conda_package("proj", "9", depends=["sqlite"]),
    )
    project.write(conda=["libsqlite", "proj"])
    project.create()
    assert (project.prefix / "lib/libsqlite3.so").read_text() == "new"
