"""Exports, each read by the tools that it is for."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.pylock import Pylock
from uv import find_uv_bin

from provision.api import export
from provision.conda.install import install_conda
from provision.conda.solve import CondaRequest, CondaSolver
from provision.lock.file import read_lock
from provision.utils.errors import InputError, RefusedError, ResourceError
from provision.utils.events import ignore_event
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_wheel
from tests.support.fake_stack import PYTHON
from tests.support.interpreters import get_interpreter
from tests.support.projects import EventRecorder, make_pure_project, read_module_value, write_files

BOTH = '[target]\nplatforms = ["linux-64", "win-64"]\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mirror(mirror):
    pip = make_conda_package("pip", "26.2", subdir="noarch", noarch="python", depends=["python"])
    gxx = [make_conda_package("gxx", gcc, depends=[f"gxx_impl_linux-64 {gcc}"]) for gcc in fake_stack.GCCS]
    mirror.add_conda("conda-forge", pip, *gxx)
    Path("provision.toml").write_text(fake_stack.TORCH_RECIPE + BOTH)
    return mirror


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_conda_lock_holds_every_locked_file_and_condas_own_pip(mirror):
    exported = export(format="conda-lock", output="conda-lock.yml")
    entries = yaml.safe_load(Path("conda-lock.yml").read_text())["package"]
    for platform, locked in read_lock(Path("provision.lock")).platforms.items():
        urls = {entry["hash"]["sha256"]: entry["url"] for entry in entries if entry["platform"] == platform}
        assert all(urls.pop(package.sha256).startswith(mirror.url) for package in (*locked.conda, *locked.wheels))
        added = sorted(url.rpartition("/")[2] for url in urls.values())
        assert added == ["gxx-13.4.0-0.conda"] * (platform == "linux-64") + ["pip-26.2-0.conda"]
    torch = {entry["platform"]: entry["url"] for entry in entries if entry["name"] == "torch"}
    assert "/pypi/" in torch["linux-64"]
    assert "/whl/cu128/" in torch["win-64"]
    assert any("toolkit view" in omission for omission in exported.not_carried)
    assert export(format="conda-lock").text == exported.text


def test_explicit_is_for_one_platform_with_each_package_after_its_dependencies(mirror):
    exported = export(format="explicit")
    names = re.findall(r"/([^/]+)-[^-]+-[^-]+\.conda#[0-9a-f]{32}$", exported.text, re.MULTILINE)
    assert names.index("python") < names.index("pip")
    assert names.index("cuda-version") < names.index("cuda-cudart")
    assert "wheels" in exported.not_carried[0]
    assert "win-64" in exported.not_carried[-1]
    assert "/linux-64/" not in export(format="explicit", platform="win-64").text


def test_uv_installs_the_pylock_export(mirror):
    export(format="pylock", output="pylock.toml")
    Pylock.from_dict(tomllib.loads(Path("pylock.toml").read_text()))
    run(find_uv_bin(), "venv", "--python", get_interpreter(PYTHON), "venv")
    run(find_uv_bin(), "pip", "install", "--python", "venv", "--requirements", "pylock.toml")
    assert run("venv/bin/python", "-c", "import torch; print(torch.__version__, torch.version.cuda)") == "2.9.1 12.8\n"


@pytest.mark.parametrize("format", ["conda-lock", "explicit", "pylock", "dockerfile"])
def test_no_export_holds_a_credential(mirror, use_mirror, format):
    mirror.login, mirror.token = ("me", "the-password"), "the-token"
    use_mirror(mirror)
    mirror.add_wheels("corp", make_wheel("inhouse", "1.0"))
    index = f'[dependencies.indexes.corp]\nurl = "{mirror.index_url("corp")}"\npackages = ["inhouse"]\n'
    Path("provision.toml").write_text(fake_stack.CUDA_RECIPE + index)
    exported = export(format=format)
    assert mirror.url in exported.text
    assert not re.search("the-password|the-token", exported.text)
    assert any("credentials" in omission for omission in exported.not_carried)


def test_the_dockerfiles_own_steps_make_the_environment(mirror, tmp_path):
    write_files(Path("src/my ops"), make_pure_project("mine", "VALUE = 7"))
    extension = '[extensions]\nmine = { path = "./src/my ops" }  # $HOME stays as it is\n'
    Path("provision.toml").write_text(fake_stack.CUDA_RECIPE + extension)
    text = export(format="dockerfile", gpus=["sm_86"]).text
    image = tmp_path / "image"
    embedded = {name: body for _, name, body in re.findall(r'(?ms)^COPY <<"(\w+)" /(\S+)\n(.*?)^\1$', text)}
    assert tomllib.loads(embedded["project/provision.toml"]) == tomllib.loads(Path("provision.toml").read_text())
    write_files(image, embedded)
    for source, target in map(json.loads, re.findall(r"(?m)^COPY (\[.*)", text)):
        Path(image, target[1:]).parent.mkdir()
        os.rename(source, image / target[1:])
    command = re.sub(r"(?<=[ =])/", f"{image}/", re.findall(r".*provision create.*", text)[0])
    command = command.replace("provision create", f"{sys.executable} -m provision create --no-verify")
    assert "for GPU 8.6" in run("sh", "-c", command, cwd=image / "project")
    assert read_module_value(image / "opt/env", "mine") == "7"


def test_a_path_outside_dockers_context_is_refused(mirror):
    write_files(Path("mine"), make_pure_project("mine"))
    write_files(
        Path("project"), {"provision.toml": fake_stack.CUDA_RECIPE + '[extensions]\nmine = { path = "../mine" }'}
    )
    with pytest.raises(InputError, match="Docker cannot copy `mine`"):
        export("project", format="dockerfile")
    assert "the extensions mine" in export("project", format="pylock").not_carried[-1]


def test_only_an_earlier_export_is_overwritten(mirror):
    for _ in range(2):
        export(format="dockerfile", output="Dockerfile")
    Path("Dockerfile").write_text("FROM mine")
    for path in ("Dockerfile", "provision.lock", "."):
        with pytest.raises(InputError, match="did not write it"):
            export(format="dockerfile", output=path)
    assert Path("Dockerfile").read_text() == "FROM mine"


def test_a_name_that_the_other_tool_would_misread_is_pointed_out(mirror):
    export(format="conda-lock", output="lock.yml", listener=(events := EventRecorder()))
    assert "`-lock.yml`" in events.join_notices()


def test_a_stale_lock_is_never_exported(mirror):
    export(format="pylock")
    Path("provision.toml").write_text(fake_stack.CUDA_RECIPE + '[dependencies]\npypi = ["six"]\n')
    with pytest.raises(RefusedError, match="the recipe has changed"):
        export(format="pylock", locked=True)
    assert "six-1.17.0" in export(format="pylock").text
    mirror.add_wheels("pypi", make_wheel("six", "1.17.0", {"other.py": ""}))
    with pytest.raises(ResourceError, match=r"no `six-1\.17\.0.*` with the locked hash"):
        export(format="pylock")


def test_the_commands_print_results_and_refuse_bad_usage(mirror, provision):
    assert tomllib.loads(provision("export", "--format", "pylock", "-o", "-").stdout)["created-by"] == "provision"
    assert "does not carry:\n  the conda packages" in provision("export", "--format=pylock", "-o", "pylock.toml").stdout
    for argv, hint in ((["--format=condalock"], "`conda-lock`"), (["--format=explicit", "--platform=osx"], "win-64")):
        refused = provision("export", *argv)
        assert refused.returncode == 2
        assert hint in refused.stderr


@pytest.mark.real
def test_conda_lock_and_micromamba_install_the_export_and_nvcc_compiles_there(
    provision, real_variables, monkeypatch, tmp_path
):
    monkeypatch.setenv("PROVISION_CACHE_DIR", real_variables["PROVISION_CACHE_DIR"])
    request = CondaRequest(
        platform="linux-64", channels=("conda-forge",), specs=("micromamba",), glibc="2.28", cuda="12"
    )
    install_conda(CondaSolver().solve(request), tmp_path / "mamba", "linux-64", ignore_event)
    variables = real_variables | {"MAMBA_ROOT_PREFIX": str(tmp_path / "root"), "PIP_NO_CACHE_DIR": "1"}
    run(find_uv_bin(), "venv", "--python", sys.executable, "tool", env=variables)
    run(find_uv_bin(), "pip", "install", "--python", "tool", "conda-lock>=4,<5", env=variables)
    micromamba = tmp_path / "mamba/bin/micromamba"

    assert provision("export", "cuda-12.8", "--format", "conda-lock", "-o", "conda-lock.yml").returncode == 0
    assert provision("export", "cuda-12.8", "--format", "explicit", "-o", "explicit.txt").returncode == 0
    entries = yaml.safe_load(Path("conda-lock.yml").read_text())["package"]
    wheels = {entry["name"]: entry["version"] for entry in entries if entry["manager"] == "pip"}
    Path("kernel.cu").write_text(
        "#include <cuda_fp16.h>\n__global__ void twice(__half* x) { *x += *x; }\nint main() {}"
    )
    for name, command in (
        ("by-micromamba", [micromamba, "create", "--yes", "--file", "conda-lock.yml"]),
        ("by-conda-lock", ["tool/bin/conda-lock", "install", "--conda", micromamba, "conda-lock.yml"]),
        ("explicit", [micromamba, "create", "--yes", "--file", "explicit.txt"]),
    ):
        run(*command, "--prefix", prefix := tmp_path / name, env=variables)
        isolated_variables = {"PATH": str(prefix / "bin")}
        assert "release 12.8" in run("nvcc", "--version", env=isolated_variables)
        run("nvcc", "-arch=sm_90", "kernel.cu", "-o", f"{name}.out", env=isolated_variables)
        assert "sm_90" in run("cuobjdump", "--list-elf", f"{name}.out", env=isolated_variables)
        if name != "explicit":
            installed = json.loads(run("python", "-I", "-m", "pip", "list", "--format=json", env=isolated_variables))
            assert {distribution["name"]: distribution["version"] for distribution in installed} == wheels
