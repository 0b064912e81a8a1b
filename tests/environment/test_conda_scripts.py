"""The activation and post-link scripts of conda packages."""

import subprocess

import pytest

from provision import api
from tests.support.archives import make_conda_package

ACTIVATION_SCRIPT = """\
export JAVA_HOME_CONDA_BACKUP="$JAVA_HOME" JAVA_HOME="$CONDA_PREFIX/lib/jvm" QUOTED='a "b" $c'
export PLUGIN_PATH="$CONDA_PREFIX/plugins${PLUGIN_PATH:+:$PLUGIN_PATH}" CC=other-compiler
"""


def test_activation_scripts_apply_except_those_of_the_toolchain(project, mirror, monkeypatch):
    files = {"etc/conda/activate.d/java.sh": ACTIVATION_SCRIPT, "etc/conda/env_vars.d/proj.json": '{"PROJ_DATA": "p"}'}
    toolkit_files = {"etc/conda/activate.d/nvcc.sh": "export FROM_TOOLKIT=1"}
    mirror.add_conda(
        "conda-forge", make_conda_package("java", "1", files), make_conda_package("cuda-extra", "1", toolkit_files)
    )
    project.write(conda=["java", "cuda-extra"])
    project.create()
    monkeypatch.setenv("PLUGIN_PATH", "/inherited")
    monkeypatch.delenv("JAVA_HOME", raising=False)
    expected = {
        "JAVA_HOME": f"{project.prefix}/lib/jvm",
        "QUOTED": 'a "b" $c',
        "PROJ_DATA": "p",
        "PLUGIN_PATH": f"{project.prefix}/plugins:/inherited",
        "CC": f"{project.prefix}/bin/x86_64-conda-linux-gnu-gcc",
        "FROM_TOOLKIT": None,
        "JAVA_HOME_CONDA_BACKUP": None,
    }
    output = subprocess.check_output(["sh", "-c", f". {project.prefix}/activate.sh && env -0"], text=True)
    from_script = dict(line.split("=", 1) for line in output.split("\0") if line)
    for variables in (from_script, api.environment_variables(prefix=project.prefix)):
        assert {name: variables.get(name) for name in expected} == expected


def test_an_allowed_post_link_script_runs_and_its_files_belong_to_the_environment(project, mirror):
    files = {"bin/.eager-post-link.sh": 'echo "$PKG_NAME" > "$PREFIX/share/generated"'}
    mirror.add_conda("conda-forge", make_conda_package("eager", "1", files))
    project.write(conda=["eager"])
    project.create()
    project.write(conda=["eager"], **{"post-link": ["eager"]})
    project.create()
    assert (project.prefix / "share/generated").read_text() == "eager\n"
    api.remove(prefix=project.prefix)
    assert not project.prefix.exists()


def test_a_failing_post_link_script_is_an_error(project, mirror):
    mirror.add_conda("conda-forge", make_conda_package("eager", "1", {"bin/.eager-post-link.sh": "exit 3"}))
    project.write(conda=["eager"], **{"post-link": ["eager"]})
    with pytest.raises(api.RefusedError, match="status 3"):
        project.create()
