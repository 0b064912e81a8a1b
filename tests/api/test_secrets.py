"""No secret reaches an export, a pack, an error or a log."""

import os
import zipfile
from pathlib import Path

import pytest

from provision import api
from tests.support.archives import make_conda_package, make_sdist, make_wheel
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import make_pure_project, read_module_value, write_files

SECRET_VARIABLES = [("HF_TOKEN", "opensesame"), ("CORP_CREDENTIAL", "opensesame"), ("CORP", "a1b2c3d4e5f6a7b8c9d0e1")]


@pytest.mark.parametrize(("name", "secret"), SECRET_VARIABLES)
def test_a_build_variable_reaches_neither_dockerfile_nor_pack(project, mirror, tmp_path, monkeypatch, name, secret):
    mirror.add_wheels("pypi", make_sdist("demo", "1.0", make_pure_project("demo", hook=f"os.environ[{name!r}]")))
    project.write(
        f'{CUDA_RECIPE}[extensions]\ndemo = {{ version = "1.0", env = {{ {name} = "{secret}", FAST = "1" }} }}\n'
    )
    dockerfile = api.export(format="dockerfile").text
    assert secret not in dockerfile
    assert 'FAST = "1"' in dockerfile
    assert f'{name}="$(cat /run/secrets/{name})"' in dockerfile
    api.pack(output=tmp_path / "demo.pack", gpus=["9.0"])
    with zipfile.ZipFile(tmp_path / "demo.pack") as pack:
        assert secret.encode() not in b"".join(map(pack.read, pack.namelist()))
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "empty-cache"))
    api.create_from_pack(tmp_path / "demo.pack", prefix=project.prefix, verify=False)
    assert read_module_value(project.prefix, "demo") == "1"


@pytest.mark.parametrize(("name", "secret"), SECRET_VARIABLES)
def test_a_build_variable_reaches_neither_error_nor_log(project, tmp_path, name, secret):
    project.create()
    write_files(
        tmp_path / "checkout", make_pure_project("demo", hook=f"raise ValueError('rejected ' + os.environ[{name!r}])")
    )
    with pytest.raises(api.RefusedError) as error:
        api.build(tmp_path / "checkout", project.prefix, env={name: secret})
    assert "ValueError: rejected ***" in error.value.message
    (log,) = Path(os.environ["PROVISION_CACHE_DIR"]).rglob("demo-*.log")
    assert secret not in log.read_text()


@pytest.mark.parametrize("name", ["CORP_PAT", "CORP"])
@pytest.mark.parametrize("format_name", ["pylock", "conda-lock", "dockerfile"])
def test_a_variable_in_an_index_path_is_not_expanded(project, mirror, monkeypatch, format_name, name):
    monkeypatch.setenv(name, "opensesame")
    mirror.add_wheels("opensesame", make_wheel("inhouse", "1"))
    mirror.add_conda("conda-forge", make_conda_package("pip", "26"))
    index = f'indexes = {{ corp = {{ url = "{mirror.url}/${{{name}}}", packages = ["inhouse"] }} }}\n'
    project.recipe.write_text(f'{CUDA_RECIPE}[dependencies]\npypi = ["inhouse"]\n{index}')
    text = api.export(format=format_name).text
    assert "opensesame" not in text
    assert f"{mirror.url}/${{{name}}}" in text


@pytest.mark.parametrize("password", ['open"sesame', "open'sesame", "open@sesame", "open\\sesame", "open/sesame"])
def test_a_url_password_does_not_reach_the_dockerfile(project, mirror, password):
    mirror.add_wheels("corp", make_wheel("inhouse", "1"))
    recipe = CUDA_RECIPE + "[dependencies]\nindexes = {{ corp = {{ url = '''{}/corp''', packages = ['inhouse'] }} }}\n"
    project.recipe.write_text(recipe.format(mirror.url))
    api.lock()
    project.recipe.write_text(recipe.format(mirror.url.replace("//", f"//me:{password}@")))
    text = api.export(format="dockerfile").text
    assert "sesame" not in text
    assert f'url = "{mirror.url}/corp"' in text


@pytest.mark.parametrize("format_name", ["pylock", "dockerfile"])
def test_an_edited_export_is_not_overwritten(project, tmp_path, format_name):
    output = tmp_path / "pylock.toml"
    for _ in range(2):
        api.export(format=format_name, output=output)
    output.write_text(edited_text := output.read_text() + "RUN make\n")
    with pytest.raises(api.InputError):
        api.export(format=format_name, output=output)
    assert output.read_text() == edited_text
