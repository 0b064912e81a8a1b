"""`init`, for this machine and from the files that projects have."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from provision.api import _init as init_module
from provision.api import init
from provision.compat.plan import ConflictError
from provision.host.machine import Gpu, Machine
from provision.importers.manifest import DEPTH_LIMIT, ENTRY_LIMIT
from provision.recipe.parse import parse_recipe
from provision.utils.errors import InputError
from tests.support import fake_stack
from tests.support.archives import make_sdist, make_wheel

RECIPE = Path("provision.toml")
TORCH_INDEXES = "https://download.pytorch.org/whl"
SETUP = "from setuptools import setup\nopen('ran', 'w')\nsetup(name='{}')\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_machine(monkeypatch)


def on_machine(monkeypatch, driver=None, architecture=None):
    gpus = (Gpu(name="GPU", architecture=architecture),) if architecture else ()
    machine = Machine(platform="linux-64", glibc="2.35", driver=driver, gpus=gpus)
    monkeypatch.setattr(init_module, "detect_machine", lambda: machine)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


class Imported:
    def __init__(self, name, text=None, *, offline=True, **options):
        self.result = init(name if text is None else write(name, text), offline=offline, **options)
        document = tomllib.loads(RECIPE.read_text())
        self.stack, self.dependencies, self.extensions = map(document.get, ("stack", "dependencies", "extensions"))
        self.choice = self.result.plan.platforms["linux-64"]

    def list_values(self, action):
        return [note.entry for note in self.result.notes if note.action == action]


def import_environment(*dependencies, channels=(), pip=()):
    lines = ["channels:", *(f"  - {channel}" for channel in channels), "dependencies:"]
    lines += [*(f"  - {dependency}" for dependency in dependencies), "  - pip:", *(f"    - {entry}" for entry in pip)]
    return Imported("environment.yml", "\n".join(lines))


def import_requirements(*lines, **options):
    return Imported("requirements.txt", "\n".join(lines), **options)


def test_a_first_recipe_fits_this_machine(monkeypatch):
    on_machine(monkeypatch, "535.104.05", "6.1")
    choice = init().plan.platforms["linux-64"]
    document = tomllib.loads(RECIPE.read_text())
    assert document["target"] == {"platforms": ["linux-64"], "gpus": ["6.1"], "driver": "535.104.05"}
    assert (document["stack"]["cuda"], choice.torch_variant, choice.status) == ("12.6", "cu126", "known good")
    assert choice.torch.startswith(document["stack"]["torch"] + ".")


def test_the_commented_examples_are_valid_when_switched_on():
    init(torch="2.9")
    lines = [line.removeprefix("# ") if " = " in line else line for line in RECIPE.read_text().splitlines()]
    assert parse_recipe("\n".join(lines), RECIPE).linux.gpus == ("8.6", "9.0")


def test_options_fill_the_stack_and_with_goes_where_it_belongs():
    imported = Imported(None, torch="2.4", cuda="12.1", packages=["cudnn", "einops>=0.7", "torch-scatter==2.1.2"])
    assert imported.stack == {"python": "3.12", "cuda": "12.1", "torch": "2.4", "cuda-libraries": ["cudnn"]}
    assert (imported.dependencies, imported.extensions) == ({"pypi": ["einops>=0.7"]}, {"torch-scatter": "2.1.2"})


def test_torch_can_be_left_out():
    assert "torch" not in Imported(None, torch="none", cuda="12.8").stack


def test_options_that_cannot_work_write_nothing():
    with pytest.raises(ConflictError):
        init(torch="2.1", cuda="13.0")
    with pytest.raises(InputError, match="`--cuda`: `new` is not a version"):
        init(cuda="new")
    assert not RECIPE.exists()


@pytest.mark.parametrize("link", [False, True])
def test_no_file_is_overwritten(link):
    RECIPE.symlink_to("elsewhere") if link else RECIPE.write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        init(write("requirements.txt", "numpy"))
    assert not Path("elsewhere").exists()
    assert link or RECIPE.read_text() == "mine"


def test_a_research_environment_keeps_its_intent_and_none_of_its_code_runs():
    write("submodules/raster/setup.py", SETUP.format("fast_raster"))
    Path("submodules/knn").mkdir()
    imported = import_environment(
        *("python=3.8.18", "pip=23.1", "pytorch::pytorch=2.0.1", "pytorch::torchvision=0.15.2", "pytorch-cuda=11.8"),
        *("gxx_linux-64=10.4", "cudnn=8.9", "setuptools=59.5", "scipy >= 1.7", "bioconda::hmmer=3.3", "timm=0.9.7"),
        channels=["pytorch", "nvidia", "conda-forge", "defaults"],
        pip=["submodules/raster", "./submodules/knn", "opencv-python  # to read frames"],
    )
    assert imported.stack == {
        "python": "3.8",
        "cuda": "11.8",
        "torch": "2.0.1",
        "compiler": "gcc 10",
        "cuda-libraries": ["cudnn"],
    }
    assert imported.dependencies == {
        "conda": ["setuptools 59.5.*", "scipy >=1.7", "bioconda::hmmer 3.3.*"],
        "pypi": ["torchvision", "timm==0.9.7", "opencv-python"],
        "channels": ["bioconda"],
    }
    assert imported.extensions == {"fast-raster": {"path": "submodules/raster"}, "knn": {"path": "submodules/knn"}}
    assert (imported.choice.torch_variant, imported.choice.status) == ("cu118", "known good")
    assert imported.list_values("check") == ["./submodules/knn"]
    assert {"pip=23.1", "channel defaults"} <= set(imported.list_values("dropped"))
    assert not list(Path().rglob("ran"))


@pytest.mark.parametrize(
    ("dependencies", "channels", "stack"),
    [
        (["pytorch=1.12.1", "cudatoolkit=11.6"], [], {"cuda": "11.6", "torch": "1.12.1"}),
        (["pytorch=2.1", "cuda-toolkit"], ["nvidia/label/cuda-11.8.0"], {"cuda": "11.8", "torch": "2.1"}),
        (["pytorch", "nvidia/label/cuda-12.1.1::cuda"], [], {"cuda": "12.1", "torch": "*"}),
        (["pytorch=2.0.1=py3.9_cuda11.8_cudnn8.7.0_0"], [], {"cuda": "11.8", "torch": "2.0.1"}),
        (["pytorch[version='>=2.1,<2.3']"], [], {"torch": "<2.3,>=2.1"}),
        (["pytorch=2.1.*", "cpuonly", "python=3.10"], [], {"python": "3.10", "torch": "2.1"}),
        (["pytorch=2.2", "pytorch-cuda=12.1", "cudatoolkit=11.8"], [], {"cuda": "12.1", "torch": "2.2"}),
        (["pytorch=2.4", "pytorch-cuda=12.1", "cuda-nvcc=12.4.131"], [], {"cuda": "12.4", "torch": "2.4+cu121"}),
        (["pytorch", "torchvision=0.13.1"], [], {"torch": "1.12.1"}),
        (["pytorch-cuda=12.1"], [], {"cuda": "12.1", "torch": "*"}),
        (["cuda-nvcc=12.6", "libcublas-dev"], [], {"cuda": "12.6", "cuda-libraries": ["cublas"]}),
    ],
)
def test_conda_pins_add_up_to_a_stack(dependencies, channels, stack):
    imported = import_environment(*dependencies, channels=channels)
    assert (imported.stack, imported.result.plan.ok) == (stack, True)
    assert "conda" not in imported.dependencies


@pytest.mark.parametrize(
    ("lines", "stack"),
    [
        (["torch==2.1.0+cu118"], {"cuda": "11.8", "torch": "2.1.0+cu118"}),
        (["torch==2.1"], {"torch": "2.1.0"}),
        (["Torch >= 2.0, < 2.3"], {"torch": "<2.3,>=2.0"}),
        (["torch==2.1.2", f"--index-url {TORCH_INDEXES}/cu118"], {"cuda": "11.8", "torch": "2.1.2"}),
        ([f"torch==2.1.2 --extra-index-url={TORCH_INDEXES}/cu113"], {"torch": "2.1.2"}),
        ([f"-f {TORCH_INDEXES}/torch_stable.html", "torchvision==0.14.1+cu116"], {"cuda": "11.6", "torch": "1.13.1"}),
        (
            [f"{TORCH_INDEXES}/cu118/torch-2.2.0%2Bcu118-cp310-cp310-linux_x86_64.whl"],
            {"python": "3.10", "cuda": "11.8", "torch": "2.2.0"},
        ),
        (["torch==2.4.0+cpu"], {"torch": "2.4.0"}),
        (['torch==2.2.0; sys_platform == "darwin"', 'torch==2.3.0; sys_platform != "darwin"'], {"torch": "2.3.0"}),
        (["torch==2.7.0", "nvidia-cuda-runtime-cu12==12.6.77", "triton==3.3.0"], {"cuda": "12.6", "torch": "2.7.0"}),
        (["torch-scatter -f https://example.org/whl/torch-2.5.0+cu124.html"], {"cuda": "12.4", "torch": "2.5"}),
    ],
)
def test_pip_pins_add_up_to_a_stack(lines, stack):
    imported = import_requirements(*lines)
    assert (imported.stack, imported.result.plan.ok) == (stack, True)
    assert set(imported.dependencies.get("pypi", ())) <= {"torchvision"}


def test_a_toolkit_or_compiler_that_cannot_be_had_moves_to_the_nearest_and_is_listed():
    imported = import_environment("pytorch=1.9.1", "cudatoolkit=11.1")
    assert (imported.stack, imported.choice.torch_variant) == ({"cuda": "11.3", "torch": "1.9.1"}, "cu111")
    assert imported.list_values("changed") == ['cuda = "11.1"']


def test_a_torch_that_does_not_fit_this_machine_is_preserved_and_the_conflict_is_reported(monkeypatch):
    on_machine(monkeypatch, "580.65", "12.0")
    imported = import_requirements("torch==1.13.1", keep_pins=True)
    assert imported.stack == {"torch": "1.13.1"}
    assert "no-kernel-image" in [conflict.kind for conflict in imported.result.plan.conflicts]


def test_a_full_dump_loses_its_build_strings_and_system_libraries():
    libraries = ["_libgcc_mutex=0.1=main", "openssl=3.0.12=h7f8727e_0", "libffi=3.4.4=h6a678d5_0", "mkl=2023.1=h2_4"]
    libraries += ["libgomp=11.2.0=h1234567_1", "libcublas=11.11.3.6=0", "cuda-cupti=12.2.140=0"]
    imported = import_environment(
        *libraries,
        *("cuda-cudart=11.8.89=0", "python=3.9.18=h955ad1f_0", "pytorch=2.0.1=py3.9_cuda11.8_cudnn8.7.0_0"),
        *("numpy=1.26.2=py39h5f9d8c6_0", "librosa=0.10.1=pyhd8ed1ab_0", "ffmpeg=4.3=hf484d3e_0"),
        *("torchtriton=2.0.0=py39", "pytorch3d=0.7.4=py39_cu118_pyt201", "stack_data=0.6.2=pyhd8ed1ab_0"),
        pip=["stack-data==0.6.3"],
    )
    assert imported.stack == {"python": "3.9", "cuda": "11.8", "torch": "2.0.1"}
    assert imported.dependencies == {
        "conda": ["numpy 1.26.2.*", "librosa 0.10.1.*", "ffmpeg"],
        "pypi": ["stack-data==0.6.3"],
    }
    assert imported.extensions["pytorch3d"]["rev"] == "v0.7.4"
    assert set(imported.list_values("dropped")) == {
        *libraries,
        "torchtriton=2.0.0=py39",
        "stack_data=0.6.2=pyhd8ed1ab_0",
    }


def test_the_output_of_conda_list_is_read_under_the_name_requirements_txt():
    imported = import_requirements(
        "# platform: linux-64", "pytorch=1.12.1=py3.8_cuda11.3_cudnn8_0", "einops=0.6.1=pypi_0"
    )
    assert (imported.stack, imported.dependencies) == ({"cuda": "11.3", "torch": "1.12.1"}, {"pypi": ["einops==0.6.1"]})


@pytest.mark.parametrize(
    ("line", "name", "source"),
    [
        ("git+https://example.org/a/Ops.git@v1.2", "ops", {"git": "https://example.org/a/Ops.git", "rev": "v1.2"}),
        ("-e git+https://example.org/a@fix/x#egg=my_a", "my-a", {"git": "https://example.org/a", "rev": "fix/x"}),
        ("b@git+ssh://git@example.org/a.git@0f3c", "b", {"git": "ssh://git@example.org/a.git", "rev": "0f3c"}),
        ("-e git+git@example.org:me/a.git#egg=a", "a", {"git": "git@example.org:me/a.git"}),
        ("https://example.org/me/a/archive/refs/tags/v2.zip", "a", {"git": "https://example.org/me/a", "rev": "v2"}),
        (
            "git+https://example.org/a/#subdirectory=py/ops",
            "a",
            {"git": "https://example.org/a", "subdirectory": "py/ops"},
        ),
        ("torch_sparse==0.6.16+pt113cu117", "torch-sparse", "0.6.16"),
        ("flash-attn==2.7.4.post1 --no-build-isolation", "flash-attn", "2.7.4.post1"),
        ("https://example.org/flash_attn-2.5.8+cu122torch2.3-cp310-cp310-linux_x86_64.whl", "flash-attn", "2.5.8"),
        ("-e .\\ops[dev]", "ops", {"path": "ops", "editable": True}),
        ("ops @ file:./lib/ops", "ops", {"path": "lib/ops"}),
    ],
)
def test_what_must_be_built_becomes_an_extension(line, name, source):
    assert import_requirements(line).extensions == {name: source}


def test_paths_start_from_the_new_recipe():
    write("ops/setup.py", SETUP.format("ops"))
    write("setup.py", SETUP.format("top"))
    imported = Imported("envs/gpu.yml", "dependencies:\n- pip:\n  - -e ..\n  - ./ops\n")
    assert imported.extensions == {"top": {"path": ".", "editable": True}, "ops": {"path": "ops"}}


def test_includes_constraints_hashes_and_frozen_paths():
    write("more/base.txt", "-r deeper.txt\nsix==1.16.0 \\\n    --hash=sha256:00 \\\n    --hash=sha256:11\n")
    write("more/deeper.txt", "certifi @ file:///croot/certifi_169/work\n")
    write("limits.txt", "numpy<2\nunused==1\n")
    imported = import_requirements(
        "-r more/base.txt", "-rmore/deeper.txt", "-c limits.txt", "numpy>=1.20", "a[b]; os_name=='nt'"
    )
    assert imported.dependencies["pypi"] == ["certifi", "six==1.16.0", "numpy>=1.20,<2", 'a[b]; os_name == "nt"']
    assert imported.list_values("dropped") == ["--hash", "unused==1"]


def test_a_private_index_keeps_its_packages_and_loses_its_password():
    imported = import_requirements(
        "-i https://me:hunter22@pypi.example.com/simple", "inhouse", "git+https://hunter22@example.org/a"
    )
    index = {"url": "https://pypi.example.com/simple", "packages": ["inhouse"]}
    assert imported.dependencies["indexes"] == {"example-com": index}
    assert "hunter22" not in RECIPE.read_text() + repr(imported.result)


def test_what_cannot_be_carried_over_is_for_the_user_to_check():
    lost = ["https://example.org/en_model-3.0.tar.gz", "hg+https://example.org/a", "simple-knn"]
    imported = import_requirements("--extra-index-url https://example.org/simple", "inhouse", *lost)
    assert imported.list_values("check") == [*lost, "--extra-index-url https://example.org/simple"]
    assert (imported.dependencies, imported.extensions) == ({"pypi": ["inhouse"]}, {})


def test_channels_by_url_become_names():
    channels = ["https://example.org/anaconda/cloud/pytorch/", "https://example.org/pkgs/main/linux-64"]
    imported = import_environment("numpy", channels=[*channels, "https://example.org/t/hunter22/lab"])
    assert imported.dependencies["channels"] == ["lab"]
    assert imported.list_values("check") == ["channel https://example.org/t/***/lab"]


def test_a_pyproject_with_uv_sources():
    imported = Imported(
        "pyproject.toml",
        f"""
        build-system.requires = ["setuptools"]
        project.name = "My_Lab"
        project.requires-python = ">=3.10,<3.13"
        project.dependencies = ["torch==2.6.0", "inhouse", "ops", "tqdm"]
        project.optional-dependencies.train = ["wandb"]
        [tool.uv]
        sources.torch = [{{ index = "gpu", marker = "sys_platform == 'linux'" }}]
        sources.inhouse.index = "corp"
        sources.ops = {{ git = "https://example.org/ops", tag = "v1" }}
        index = [
            {{ name = "gpu", url = "{TORCH_INDEXES}/cu126", explicit = true }},
            {{ name = "corp", url = "https://example.org/simple", explicit = true }},
        ]
        """,
    )
    assert imported.stack == {"python": "<3.13,>=3.10", "cuda": "12.6", "torch": "2.6.0"}
    assert imported.dependencies["pypi"] == ["inhouse", "tqdm"]
    assert imported.dependencies["indexes"]["example-org"]["packages"] == ["inhouse"]
    assert imported.extensions == {
        "ops": {"git": "https://example.org/ops", "rev": "v1"},
        "my-lab": {"path": ".", "editable": True},
    }
    assert imported.list_values("dropped") == ["project.optional-dependencies.train"]


def test_a_poetry_project():
    lines = [
        'python = "~3.10"',
        'torch = "2.1.2"',
        'numpy = "^1.24"',
        'einops = { version = "^0.6.1", extras = ["x"] }',
    ]
    imported = Imported("pyproject.toml", "\n".join(["[tool.poetry.dependencies]", *lines]))
    assert imported.stack == {"python": "<3.11,>=3.10", "torch": "2.1.2"}
    assert imported.dependencies["pypi"] == ["numpy<2,>=1.24", "einops[x]<0.7,>=0.6.1"]


def test_a_pyproject_whose_dependencies_are_in_setup_py():
    write("setup.py", "from setuptools import setup\nsetup(name='lab', install_requires=['torch==2.3.1', 'tqdm'])")
    imported = Imported("pyproject.toml", "[tool.black]\nline-length = 100\n")
    assert (imported.stack, imported.dependencies) == ({"torch": "2.3.1"}, {"pypi": ["tqdm"]})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("environment.yml", "dependencies:\n  - python=3.10\n  - pip:\n    - torch==2.1.0+cu118\n    - tqdm\n"),
        ("requirements.txt", "torch==2.1.0+cu118 \\\n  --hash=sha256:00\ntqdm\n"),
        ("pyproject.toml", '[project]\ndependencies = ["torch==2.1.0+cu118", "tqdm"]\n'),
    ],
)
def test_a_file_saved_on_windows_gives_the_same_recipe(name, text):
    assert Imported(name, text).stack["torch"] == "2.1.0+cu118"
    clean = RECIPE.read_text()
    RECIPE.unlink()
    Path(name).write_text(text, "utf-8-sig", newline="\r\n")
    Imported(name)
    assert RECIPE.read_text() == clean


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("requirements.txt", "tqdm\nnumpy=1.2\n", "line 2: `numpy=1.2` is not a valid requirement"),
        ("requirements.txt", "-r gone.txt", "line 1: `gone.txt` does not exist"),
        ("requirements.txt", "-r requirements.txt", "includes itself"),
        ("requirements.txt", "-r https://example.org/r.txt", "not a local file"),
        ("requirements.txt", "-f", "`--find-links` has no value"),
        ("requirements.txt", "# nothing\n", "lists no packages"),
        ("requirements.txt", "a\n" * (ENTRY_LIMIT + 1), f"limit of {ENTRY_LIMIT} entries"),
        ("requirements.txt", "#" * (2 << 20), "limit of 1 MiB"),
        ("environment.yml", "dependencies:\n\t- numpy", "line 2: not valid YAML"),
        ("environment.yml", "dependencies: numpy", "line 1: expected a list"),
        (
            "environment.yml",
            "dependencies:\n- numpy\n- git+https://example.org/a",
            "line 3: .* valid conda requirement",
        ),
        ("environment.yml", "jobs: {}", "has no `dependencies`"),
        ("environment.yml", "dependencies: " + "[" * 5000, "nested too deeply"),
        ("environment.yml", f"a: &a [{'b,' * 900}]\ndependencies: [{'pip: *a,' * 900}]", "limit of"),
        ("pyproject.toml", "[project]\ndependencies = 3", "Expected `array"),
        ("install.py", "import os", "not in a format that can be imported"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_names_its_cause_and_writes_nothing(name, text, message):
    with pytest.raises(InputError, match=message):
        Imported(name, text)
    assert not RECIPE.exists()


def test_includes_have_a_depth_limit():
    for depth in range(DEPTH_LIMIT + 2):
        write(f"{depth}.txt", f"tqdm\n-r {depth + 1}.txt")
    with pytest.raises(InputError, match=f"limit of {DEPTH_LIMIT} files"):
        Imported("0.txt")


def test_text_from_the_file_stays_text_in_the_recipe():
    assert import_requirements("./a\"b'c = {x}").extensions == {"a-b-c-x": {"path": "a\"b'c = {x}"}}


_PIECES = ["torch", "pytorch", "python", "cudatoolkit", "gcc", "pytorch3d", "a", "git+https://h/", "./", "-e ", "-f "]
_PIECES += [*"=.*+@#;,[]/: |<!", "==", ">=", "2", "11.8", "cu118", "rc1", "::", ".whl", "egg=", "file:", "0" * 9]


@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(_PIECES), min_size=1, max_size=6).map("".join), st.booleans())
def test_any_entry_is_imported_or_refused_by_its_own_files_name(entry, in_conda):
    RECIPE.unlink(missing_ok=True)
    name = "environment.yml" if in_conda else "requirements.txt"
    try:
        imported = Imported(name, f"dependencies: ['{entry}']" if in_conda else entry)
    except InputError as error:
        assert name in error.message
    else:
        assert imported.result.notes or imported.dependencies


def test_the_index_tells_which_python_fits_and_what_has_only_an_sdist(mirror):
    older = f"cp{fake_stack.PYTHON.replace('.', '')}"
    mirror.add_wheels(
        "pypi",
        make_wheel("viewer", "0.16.0", tag=f"{older}-{older}-manylinux_2_17_x86_64"),
        make_wheel("config", "2.3.0", requires=["grammar==4.9.*"]),
        make_sdist("grammar", "4.9.3", {"setup.py": SETUP.format("grammar")}),
        make_wheel("grammar", "4.13"),
        make_sdist("core", "0.1.5", {"setup.py": SETUP.format("core")}, requires=["paths"]),
        make_sdist("paths", "0.1.10", {"setup.py": SETUP.format("paths")}),
    )
    imported = import_requirements("viewer==0.16.0", "config", "core>=0.1", "six", offline=False)
    assert imported.stack == {"python": fake_stack.PYTHON}
    assert imported.dependencies == {"pypi": ["viewer==0.16.0", "config", "six"]}
    assert imported.extensions == {"core": ">=0.1", "grammar": "4.9.3"}  # `lock` adds `paths`
    assert not imported.list_values("check")


def test_an_older_python_is_taken_to_spare_a_build_unless_the_rest_then_fails(mirror):
    old = make_wheel("tokens", "0.13", tag="cp310-cp310-manylinux_2_17_x86_64")
    mirror.add_wheels("pypi", old, make_sdist("tokens", "0.13", {"setup.py": SETUP.format("tokens")}))
    mirror.add_wheels("pypi", make_wheel("recent", "1.0", tag="cp312-cp312-manylinux_2_17_x86_64"))
    imported = import_requirements("tokens", offline=False)
    assert (imported.stack, imported.extensions) == ({"python": "3.10"}, {})
    RECIPE.unlink()
    imported = import_requirements("tokens", "recent", offline=False)
    assert (imported.stack, imported.extensions) == ({"python": "3.12"}, {"tokens": "*"})


def test_a_package_is_not_built_because_its_oldest_release_has_no_wheel(mirror):
    mirror.add_wheels(
        "pypi",
        make_sdist("vision", "3.4", {"setup.py": SETUP.format("vision")}),
        make_wheel("vision", "4.11", requires=["arrays"]),
        make_wheel("arrays", "1.26", tag="cp312-cp312-manylinux_2_17_x86_64"),
    )
    imported = import_requirements("vision", offline=False)
    assert (imported.stack, imported.extensions) == ({"python": "3.12"}, {})


def test_a_torch_that_only_a_dependency_asks_for_is_found(mirror):
    mirror.add_wheels("pypi", make_wheel("attention", "1.0", requires=["torch==2.9.0"]))
    imported = import_requirements("attention", offline=False)
    assert (imported.stack["torch"], imported.list_values("check")) == ("2.9.0", [])


def test_a_torch_from_another_index_is_not_looked_for(mirror):
    imported = import_requirements("torch==2.9.1+cu126", "torchvision", "six", offline=False)
    assert (imported.list_values("check"), mirror.get_requested_paths("torch")) == ([], [])


def test_a_project_may_require_a_repository_that_init_does_not_clone(mirror):
    text = 'build-system.requires = []\nproject = { name = "lab", dependencies = ["ops @ git+file:///ops", "six"] }'
    imported = Imported("pyproject.toml", text, offline=False)
    assert (set(imported.extensions), imported.list_values("check")) == ({"lab", "ops"}, [])


def test_an_index_that_fails_costs_only_a_note(mirror):
    mirror.fail("six", 403)
    imported = import_requirements("six", offline=False)
    assert (imported.dependencies, imported.list_values("check")) == ({"pypi": ["six"]}, ["the wheels"])


def test_no_name_is_sent_anywhere_while_some_come_from_a_private_index(mirror):
    import_requirements(f"--extra-index-url {mirror.index_url('corp')}", "inhouse", offline=False)
    assert mirror.get_requested_paths() == []
