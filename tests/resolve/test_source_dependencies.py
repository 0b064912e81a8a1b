"""Dependencies that have only an sdist, `overrides` and `exclude-newer`, through `api`."""

from pathlib import Path

import pytest

from provision import api
from provision.lock.file import read_lock
from tests.support.archives import make_sdist, make_wheel
from tests.support.fake_stack import CUDA_RECIPE, TORCH_RECIPE
from tests.support.projects import make_pure_project, read_module_value


def make_legacy_sdist(name, version, marker_path, requires=()):
    """Without static metadata. Its backend creates `marker_path` when it is imported."""
    files = make_pure_project(name, version=version)
    files["pyproject.toml"] = files["pyproject.toml"].partition("[project]")[0].replace("]\n", "]\nrequires = []\n", 1)
    files["backend.py"] = f"open({str(marker_path)!r}, 'w')\n"
    files["setup.py"] = f"setup(name={name!r}, install_requires={list(requires)!r})"
    files["PKG-INFO"] = f"Metadata-Version: 1.1\nName: {name}\nVersion: {version}\n"
    return make_sdist(name, version, files)


def lock_versions(project, **options):
    api.lock(project.recipe, **options)
    extensions = read_lock(project.lock).extensions.get("linux-64", ())
    return project.read_pins(), {extension.name: extension.version for extension in extensions}


def test_nested_sdists_resolve_without_backtracking_or_running_code(project, mirror, tmp_path):
    marker_path = tmp_path / "backend-ran"
    mirror.add_wheels(
        "pypi",
        make_wheel("config", "0.1"),
        make_wheel("config", "1.3", requires=["parser==4.*"]),
        make_legacy_sdist("parser", "4.9", marker_path, requires=["lexer"]),
        make_legacy_sdist("parser", "5.0", marker_path),
        make_legacy_sdist("lexer", "2.0", marker_path, requires=["leaf"]),
        make_wheel("leaf", "1.0"),
    )
    project.write(pypi=["config"])
    wheels, extensions = lock_versions(project)
    assert (wheels["config"], wheels["leaf"]) == ("1.3", "1.0")
    assert extensions == {"parser": "4.9", "lexer": "2.0"}
    assert not marker_path.exists()

    mirror.add_wheels("pypi", make_legacy_sdist("lexer", "3.0", marker_path))
    project.write(pypi=["config", "leaf"])
    assert lock_versions(project)[1]["lexer"] == "2.0"
    assert lock_versions(project, upgrade_packages=["lexer"])[1]["lexer"] == "3.0"
    project.write(pypi=["leaf"])
    assert lock_versions(project)[1] == {}


def test_an_sdist_dependency_is_built_and_installed(project, mirror):
    sdist = make_sdist("parser4", "1.0", make_pure_project("parser4", "VALUE = 7"))
    mirror.add_wheels("pypi", make_wheel("config", "1.3", requires=["parser4"]), sdist)
    project.write(pypi=["config"])
    assert project.create().extensions == ("parser4",)
    assert read_module_value(project.prefix, "parser4") == "7"
    assert not project.create().changed


def test_a_release_with_wheels_for_another_python_is_not_built(project, mirror):
    mirror.add_wheels(
        "pypi",
        make_wheel("numeric", "1.0"),
        make_wheel("numeric", "2.0", tag="cp313-cp313-manylinux_2_28_x86_64"),
        make_sdist("numeric", "2.0", make_pure_project("numeric", version="2.0")),
    )
    project.write(pypi=["numeric"])
    wheels, extensions = lock_versions(project)
    assert (wheels["numeric"], extensions) == ("1.0", {})


def test_overrides_replace_the_bounds_of_dependencies(project, mirror):
    versions = (make_wheel("leaf", version) for version in ("1.0", "2.0", "3.0"))
    mirror.add_wheels("pypi", make_wheel("config", "1.0", requires=["leaf<2"]), *versions)
    project.write(pypi=["config"], overrides=["leaf==2.*"])
    assert lock_versions(project)[0]["leaf"] == "2.0"


@pytest.mark.parametrize("date", ['"2001-06-01"', "2001-06-01"])
def test_exclude_newer_does_not_apply_to_the_stack(project, mirror, date):
    mirror.add_wheels("pypi", make_wheel("leaf", "1.0"), uploaded="2001-06-01T23:00:00Z")
    mirror.add_wheels("pypi", make_wheel("leaf", "2.0"), uploaded="2001-06-02T01:00:00Z")
    project.recipe.write_text(f'{TORCH_RECIPE}[dependencies]\npypi = ["leaf"]\nexclude-newer = {date}\n')
    wheels, _ = lock_versions(project)
    assert (wheels["leaf"], wheels["torch"]) == ("1.0", "2.9.1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[dependencies]\nexclude-newer = "last year"', "is not a date"),
        ('[dependencies]\noverrides = ["torch==2.4"]', "part of the stack"),
        ('[verify]\nimports = ["os; print(1)"]', "is not a module name"),
    ],
)
def test_invalid_values_are_refused(project, text, message):
    Path("provision.toml").write_text(CUDA_RECIPE + text)
    with pytest.raises(api.InputError, match=message):
        api.plan()


def test_an_unpinned_torchcodec_matches_torch(project, mirror):
    mirror.add_wheels("pypi", *(make_wheel("torchcodec", version) for version in ("0.7.0", "0.9.1", "0.12.0")))
    project.write(TORCH_RECIPE, pypi=["torchcodec"])
    assert lock_versions(project)[0]["torchcodec"] == "0.9.1"


def test_the_exclude_newer_option_steers_an_open_torch(project):
    project.write(CUDA_RECIPE.replace('cuda = "12.8"', 'torch = "*"'))
    assert lock_versions(project, exclude_newer="2025-12-31")[0]["torch"] == "2.9.1"
