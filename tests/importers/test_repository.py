"""`init --from DIR` and `create --from DIR`, on small repositories."""

import tomllib
from pathlib import Path

import pytest

from provision import api
from provision.environment.imports import check_imports
from provision.environment.model import open_environment
from tests.support.archives import make_wheel
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import commit_files, make_pure_project, read_module_value, write_files

EXTENSION = """\
import torch
from torch.utils.cpp_extension import CUDAExtension
open("ran", "w")
setup(name="{}", ext_modules=[CUDAExtension("kernels", ["kernel.cu"])])
"""
INSTRUCTIONS = "conda create -n old python=3.7\nconda install pytorch=1.9.0 cudatoolkit=11.1 -c pytorch\n"

pytestmark = pytest.mark.usefixtures("project_directory")


@pytest.fixture
def project_directory(tmp_path, monkeypatch, machine):
    machine("580.65")
    (tmp_path / "repository").mkdir()
    monkeypatch.chdir(tmp_path / "repository")


def init_repository(files, *, offline=True, **options):
    write_files(Path(), files)
    result = api.init(".", offline=offline, **options)
    return tomllib.loads(Path("provision.toml").read_text()), result


def test_extensions_torch_and_imports_are_found_without_running_code():
    document, result = init_repository(
        {
            "requirements.txt": "tqdm\n",
            "models/__init__.py": "import torch\nimport torchvision\n",
            "models/ops/setup.py": EXTENSION.format("Deformable"),
            "tools/setup.py": "setup(name='pure')",
            "venv/pyvenv.cfg": "",
            "venv/src/other/setup.py": EXTENSION.format("other"),
            ".gitmodules": '[submodule "knn"]\n\tpath = third_party/knn\n',
        }
    )
    assert document["extensions"] == {"deformable": {"path": "models/ops"}}
    assert document["dependencies"]["pypi"] == ["tqdm", "torchvision"]
    assert (document["stack"], document["verify"]) == ({"torch": "*"}, {"imports": ["models"]})
    assert [note.entry for note in result.notes if note.action == "check"] == ["third_party/knn"]
    assert not list(Path().rglob("ran"))


def test_instructions_fill_only_what_dependency_files_leave_open():
    dockerfile = "FROM nvidia/cuda:12.1.1-devel-ubuntu22.04\nRUN pip install torch==2.1.2\n"
    files = {
        "requirements.txt": "torch==2.4.1\n",
        "Dockerfile": dockerfile,
        "README.md": "conda create -n x python=3.10",
    }
    assert init_repository(files)[0]["stack"] == {"python": "3.10", "cuda": "12.1", "torch": "2.4.1"}
    assert "python 3.10 in README.md" in Path("provision.toml").read_text()


def test_an_exported_environment_yields_to_the_requirements_file():
    pins = "".join(f"  - package{index}=1.0=h1234_0\n" for index in range(20))
    document, _ = init_repository({"environment.yml": f"dependencies:\n{pins}", "requirements.txt": "tqdm"})
    assert document["dependencies"] == {"pypi": ["tqdm"]}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpus": ["9.0"]}, {"python": "3.8", "cuda": "12.1", "torch": "2.1"}),
        ({"gpus": ["12.0"]}, {"python": "3.9", "cuda": "12.8", "torch": "2.8"}),
        ({"gpus": ["9.0"], "torch": "2.9"}, {"python": "3.10", "cuda": "12.8", "torch": "2.9"}),
        ({"gpus": ["8.6"]}, {"python": "3.7", "cuda": "11.3", "torch": "1.9.0"}),
    ],
)
def test_the_stack_moves_to_the_oldest_that_supports_the_gpu(options, expected):
    document, result = init_repository({"README.md": INSTRUCTIONS, "train.py": "import torch"}, **options)
    assert document["stack"] == expected
    assert result.plan.ok


def test_keep_pins_reports_the_conflict():
    document, result = init_repository(
        {"README.md": INSTRUCTIONS, "a.py": "import torch"}, gpus=["12.0"], keep_pins=True
    )
    assert (document["stack"]["torch"], result.plan.ok) == ("1.9.0", False)


@pytest.mark.parametrize(("gpu", "torch", "cutoff"), [("9.0", "2.4", "2024-10-01"), ("12.0", "2.8", "2025-08-06")])
def test_an_old_repository_resolves_as_of_its_date(monkeypatch, gpu, torch, cutoff):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2024-10-01T12:00:00Z")
    commit_files(Path.cwd(), {"requirements.txt": "torch\ntransformers"})
    document, _ = init_repository({}, gpus=[gpu])
    assert (document["stack"]["torch"], document["dependencies"]["exclude-newer"]) == (torch, cutoff)


def test_a_pin_without_a_wheel_moves_to_the_oldest_release_with_one(mirror):
    tags = {"1.0": "cp37-cp37m", "1.1": "cp37-cp37m", "1.2": "cp39-cp39", "1.3": "cp39-cp39"}
    wheels = (make_wheel("numeric", version, tag=f"{tag}-manylinux_2_17_x86_64") for version, tag in tags.items())
    mirror.add_wheels("pypi", *wheels, make_wheel("pure", "1.0"), make_wheel("pure", "2.0"))
    files = {"README.md": INSTRUCTIONS, "requirements.txt": "numeric==1.0\npure==1.0"}
    assert init_repository(files, gpus=["12.0"], offline=False)[0]["dependencies"]["pypi"] == [
        "numeric==1.2",
        "pure==1.0",
    ]


def test_a_uv_source_whose_marker_does_not_hold_falls_back_to_pypi():
    text = """\
[project]
dependencies = ["torch==2.7.1"]
[tool.uv]
override-dependencies = ["numpy<2"]
sources = { torch = [{ index = "arm", marker = "platform_machine == 'aarch64'" }] }
index = [{ name = "arm", url = "https://download.pytorch.org/whl/cu128", explicit = true }]
"""
    document, _ = init_repository({"pyproject.toml": text})
    assert (document["stack"], document["dependencies"]) == ({"torch": "2.7.1"}, {"overrides": ["numpy<2"]})


def test_a_wheel_name_states_the_stack():
    url = "https://example.org/flash_attn-2.8.3%2Bcu12torch2.8cxx11abiTRUE-cp312-cp312-linux_x86_64.whl"
    assert init_repository({"requirements.txt": url})[0]["stack"] == {"python": "3.12", "torch": "2.8"}


def test_an_unrelated_directory_is_refused():
    with pytest.raises(api.InputError, match="has no dependency file"):
        init_repository({"notes.txt": ""})
    assert not Path("provision.toml").exists()


def test_create_writes_the_recipe_once_and_builds_the_project(mirror):
    write_files(Path(), make_pure_project("example", "VALUE = 7"))
    write_files(Path(), {"README.md": "conda create -n x python=3.11\nconda install cuda-toolkit=12.8"})
    created = api.create(source=".", gpus=["9.0"], verify=False)
    assert read_module_value(Path(created.prefix), "example") == "7"
    Path("provision.toml").write_text(text := "# edited\n" + Path("provision.toml").read_text())
    assert not api.create(source=".", gpus=["9.0"], verify=False).changed
    assert Path("provision.toml").read_text() == text


def test_imports_are_checked_from_the_recipe_directory(mirror):
    write_files(Path(), {"provision.toml": CUDA_RECIPE, "good.py": "", "bad.py": "import missing_package"})
    environment = open_environment(api.create(gpus=["9.0"], verify=False).prefix)
    good, bad = check_imports(environment, ["good", "bad"], Path.cwd())
    assert (good.status, bad.status) == ("passed", "failed")
    assert bad.detail == f"ModuleNotFoundError: No module named 'missing_package'\nat {Path.cwd()}/bad.py:1"
    assert not Path("__pycache__").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_instructions_are_read_in_any_encoding(encoding):
    Path("README.md").write_bytes("Caf\u00e9\r\npip install \\\r\n  torch==2.4.1\r\n".encode(encoding))
    assert init_repository({"train.py": "import torch"})[0]["stack"] == {"torch": "2.4.1"}


def test_a_source_only_project_that_the_package_imports_becomes_an_extension():
    files = {"models/__init__.py": "import detectron2\ntry:\n    import apex\nexcept ImportError:\n    pass"}
    files |= {"models/ops/setup.py": EXTENSION.format("ops"), "tools/render.py": "import pytorch3d"}
    assert init_repository(files)[0]["extensions"].keys() == {"ops", "detectron2"}


@pytest.mark.parametrize(("name", "prefix"), [("pixi.toml", ""), ("pyproject.toml", "tool.pixi.")])
def test_pixi_default_environment_is_imported(name, prefix):
    text = f"""\
[{prefix}workspace]
channels = ["conda-forge"]
[{prefix}dependencies]
python = "3.11.*"
cuda-version = {{ version = "12.8.*" }}
[{prefix}target.linux-64.dependencies]
python = "3.12.*"
[{prefix}feature.gpu.pypi-dependencies]
torch = "==2.9.1"
rich = {{ version = "*", extras = ["jupyter"] }}
[{prefix}feature.docs.dependencies]
sphinx = "*"
[{prefix}environments]
default = ["gpu"]
"""
    document, _ = init_repository({name: text})
    assert document["stack"] == {"python": "3.12", "cuda": "12.8", "torch": "2.9.1"}
    assert document["dependencies"] == {"pypi": ["rich[jupyter]"]}


def test_conda_lock_is_imported_for_linux():
    text = """\
metadata: {platforms: [linux-64, win-64]}
package:
- {name: python, version: 3.10.9, manager: conda, platform: linux-64, dependencies: {}}
- {name: pywin32, version: "306", manager: conda, platform: win-64}
- {name: torch, version: 2.5.1, manager: pip, platform: linux-64}
"""
    document, _ = init_repository({"conda-lock.yml": text})
    assert (document["stack"], document["dependencies"]) == ({"python": "3.10", "torch": "2.5.1"}, {})


def test_uv_extras_and_build_settings_are_imported():
    text = """\
[project]
dependencies = ["torch-scatter"]
optional-dependencies = { cpu = ["torch==2.7.1"], cu118 = ["torch==2.7.1"], cu126 = ["torch==2.7.1"] }
[tool.uv]
sources = { torch = [{ index = "old", extra = "cu118" }, { index = "new", extra = "cu126" }] }
index = [
    { name = "old", url = "https://download.pytorch.org/whl/cu118", explicit = true },
    { name = "new", url = "https://download.pytorch.org/whl/cu126", explicit = true },
]
extra-build-dependencies = { torch_scatter = ["cython", { requirement = "torch", match-runtime = true }] }
extra-build-variables = { torch-scatter = { FAST = "1", API_TOKEN = "not-for-the-recipe" } }
"""
    document, _ = init_repository({"pyproject.toml": text})
    assert document["stack"] == {"cuda": "12.6", "torch": "2.7.1"}
    assert document["extensions"]["torch-scatter"] == {
        "version": "*",
        "build-requires": ["cython"],
        "env": {"FAST": "1"},
    }


@pytest.mark.parametrize(
    ("listed", "expected"), [("tqdm", ["tqdm", "opencv-python-headless"]), ("opencv-python", ["opencv-python"])]
)
def test_an_imported_module_is_added_unless_a_file_lists_it(listed, expected):
    document, _ = init_repository({"requirements.txt": listed, "demo.py": "import cv2"})
    assert document["dependencies"]["pypi"] == expected


def test_setup_script_is_imported_as_a_file():
    Path("setup.py").write_text("setup(name='demo', install_requires=['torch==2.4.1', 'tqdm'])")
    api.init("setup.py", offline=True)
    document = tomllib.loads(Path("provision.toml").read_text())
    assert (document["stack"], document["extensions"]) == (
        {"torch": "2.4.1"},
        {"demo": {"path": ".", "editable": True}},
    )


def test_pins_of_another_system_are_dropped():
    names = ("vc=14.3=h1_17", "ucrt=10.0=h1_0", "zlib=1.2=h1_5", "tk=8.6=h1_0", "xz=5.2=h1_0", "pillow=9.2=py39h1_3")
    text = "dependencies:\n" + "".join(f"  - {name}\n" for name in names) + "  - pip: [pywin32==306, six==1.16]"
    assert init_repository({"environment.yml": text})[0]["dependencies"] == {"conda": ["pillow"], "pypi": ["six==1.16"]}


def test_conda_pins_become_lower_bounds_when_python_moves():
    text = "dependencies: [python=3.7, pytorch=1.12.1, plyfile=0.8.1, tqdm]"
    assert init_repository({"environment.yml": text}, gpus=["12.0"])[0]["dependencies"]["conda"] == [
        "plyfile >=0.8.1",
        "tqdm",
    ]


def test_plan_moves_several_keys_instead_of_suggesting_another_gpu():
    Path("provision.toml").write_text('[stack]\npython = "3.7"\ncuda = "11.6"\ntorch = "1.12"')
    (fix,) = {conflict.fix for conflict in api.plan(gpus=["12.0"]).conflicts}
    assert fix == 'set `torch = "2.7"` and set `cuda = "12.8"` and set `python = "3.9"`'
