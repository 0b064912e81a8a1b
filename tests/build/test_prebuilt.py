"""`prebuilt = true`, with a wheel that provision built, served on loopback under each maker's pattern."""

import shutil
import tomllib
import zipfile
from pathlib import Path

import pytest

from provision import api
from provision.lock.file import read_lock
from provision.utils.cache_paths import get_cache_path
from provision.utils.elf import find_binaries
from tests.conftest import run_provision
from tests.support.archives import make_sdist, make_wheel
from tests.support.fake_stack import PYTHON, TORCH_RECIPE
from tests.support.projects import make_cuda_project, read_module_value, write_files

pytestmark = pytest.mark.real

TAG = "cp{0}-cp{0}-linux_x86_64".format(PYTHON.replace(".", ""))
GITHUB_LOCAL = "+cu12torch2.9cxx11abiTRUE"
# Name -> the page or the release directory, and the local version.
PUBLISHERS = {
    "torch-scatter": ("data.pyg.org/whl/torch-2.9.0+cu128.html", "+pt29cu128"),
    "flash-attn": ("github.com/Dao-AILab/flash-attention/releases/download", GITHUB_LOCAL),
    "mamba-ssm": ("github.com/state-spaces/mamba/releases/download", GITHUB_LOCAL),
    "causal-conv1d": ("github.com/Dao-AILab/causal-conv1d/releases/download", GITHUB_LOCAL),
    "mmcv": ("download.openmmlab.com/mmcv/dist/cu128/torch2.9.0/index.html", ""),
    "kaolin": ("nvidia-kaolin.s3.us-east-2.amazonaws.com/torch-2.9.1_cu128.html", ""),
    "gsplat": ("docs.gsplat.studio/whl/pt29cu128/gsplat/", "+pt29cu128"),
}


@pytest.fixture(scope="module")
def native_files(tmp_path_factory, real_prefix, real_variables):
    """The files of a real CUDA extension for GPU 9.0. Its runtime is static, since the fake stack has none."""
    directory = tmp_path_factory.mktemp("prebuilt")
    files = make_cuda_project()
    files["setup.py"] = files["setup.py"].replace('"cudart"', '"cudart_static", "rt", "dl"')
    files["setup.py"] = files["setup.py"].replace(
        "extra_link_args=[", 'extra_link_args=["-static-libstdc++", "-static-libgcc"] + ['
    )
    write_files(directory / "project", files)
    result = run_provision(
        "build", directory / "project", "--prefix", real_prefix, "--wheel", directory, env=real_variables
    )
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as archive:
        archive.extractall(directory / "unpacked")
    (binary,) = find_binaries(path for path in (directory / "unpacked").rglob("*") if path.is_file())
    return {"native/__init__.py": "from ._core import VALUE", "native/_core.so": binary.path.read_bytes()}


def publish_wheels(mirror, name, files, local=None):
    """Version 1.0 fits the stack. Higher versions are for another torch, ABI or Python."""
    location, default_local = PUBLISHERS[name]
    wheels = {"1.0": make_wheel(name, "1.0" + (local or default_local), files, tag=TAG)}
    wheels["2.0"] = make_wheel(name, f"2.0{default_local}", tag="cp38-cp38-linux_x86_64")
    if default_local:
        wheels["3.0"] = make_wheel(
            name, f"3.0{default_local}".replace("pt29", "pt210").replace("TRUE", "FALSE"), tag=TAG
        )
    for version, wheel in wheels.items():
        directory = f"/makers/{location}/v{version}" if "github" in location else "/files"
        mirror.files[f"{directory}/{wheel.file}"] = wheel.data
        mirror.add_wheels("pypi", make_sdist(name, version, {"setup.py": ""}))
    anchors = (f'<a href="/files/{wheel.file.replace("+", "%2B")}">{wheel.file}</a>' for wheel in wheels.values())
    mirror.files[f"/makers/{location}"] = "".join(anchors).encode()
    mirror.add_wheels("pypi", *(make_wheel(required, "1.0") for required in ("numpy", "packaging")))
    return wheels["1.0"]


@pytest.mark.parametrize("name", PUBLISHERS)
def test_each_publisher_pattern_gives_the_wheel_for_the_stack(native_files, project, mirror, name):
    expected = publish_wheels(mirror, name, native_files)
    project.recipe.write_text(f"{TORCH_RECIPE}[extensions]\n{name} = {{ prebuilt = true }}\n")
    api.lock()
    (locked,) = read_lock(project.lock).extensions["linux-64"]
    assert locked.wheel.file == expected.file
    assert "127.0.0.1" not in project.lock.read_text()
    shutil.rmtree(get_cache_path("archives"))
    assert "prebuilt, with device code for 9.0" in project.create(locked=True).checks[-1].detail
    assert read_module_value(project.prefix, "native").isdigit()


@pytest.mark.parametrize(
    ("gpu", "code", "message"),
    [("8.6", None, "none that runs on GPU 8.6"), ("9.0", "import missing", "does not import")],
)
def test_a_wheel_that_fails_inspection_is_not_installed(native_files, project, mirror, gpu, code, message):
    publish_wheels(mirror, "torch-scatter", native_files | ({"native/__init__.py": code} if code else {}))
    project.recipe.write_text(f'{TORCH_RECIPE}[extensions]\ntorch-scatter = {{ version = "1.0", prebuilt = true }}\n')
    with pytest.raises(api.RefusedError, match=message):
        project.create(gpus=[gpu])
    assert not (project.site / "native").exists()


def test_a_missing_wheel_names_the_nearest_stack_and_the_source_build(native_files, project, mirror):
    publish_wheels(mirror, "torch-scatter", native_files)
    project.recipe.write_text(
        f'[stack]\npython = "{PYTHON}"\ntorch = "2.10"\n[extensions]\ntorch-scatter.prebuilt = true'
    )
    with pytest.raises(api.RefusedError) as error:
        api.lock()
    keys = f'`torch = "2.9.1+cu128"`, `cuda = "12.8"` and `python = "{PYTHON}"`'
    assert error.value.hint == f"set {keys}, or remove `prebuilt` to build it from source"


def test_add_and_init_select_a_prebuilt_wheel_only_if_one_fits(native_files, project, mirror):
    publish_wheels(mirror, "torch-scatter", native_files)
    project.write(TORCH_RECIPE + '[target]\ngpus = ["9.0"]\n')
    assert api.add(["torch-scatter"]).edits == (
        "added `torch-scatter` to `[extensions]`, as the maker's prebuilt wheel",
    )
    for torch, expected in (("2.9.1", {"version": "*", "prebuilt": True}), ("2.16.0", "*")):
        project.recipe.unlink()
        Path("requirements.txt").write_text(f"python=={PYTHON}\ntorch=={torch}\ntorch-scatter")
        api.init("requirements.txt")
        assert tomllib.loads(project.recipe.read_text())["extensions"]["torch-scatter"] == expected
