"""Wheel URLs and files, `find-links`, and wheels that were built for one stack."""

import random
import shutil
import tomllib
from pathlib import Path

import pytest

from provision import api
from provision.compat.binary_packages import parse_local_version
from provision.lock.file import read_lock
from provision.utils.cache_paths import get_cache_root
from tests.support.archives import make_conda_package, make_wheel
from tests.support.fake_stack import CUDA_RECIPE, PYTHON, TORCH_RECIPE
from tests.support.projects import read_module_value

OPEN_RECIPE = f'[stack]\npython = "{PYTHON}"\ncuda = ">=12.6,<13.1"\n'


def publish_page(mirror, path, *wheels):
    for wheel in wheels:
        mirror.files[f"/store/{wheel.file}"] = wheel.data
    mirror.files[path] = "".join(
        f'<a href="/store/{wheel.file.replace("+", "%2B")}">x</a>' for wheel in wheels
    ).encode()
    return mirror.url + path


def make_value_wheel(name, version, value, **options):
    return make_wheel(name, version, {f"{name}/__init__.py": f"VALUE = {value}"}, **options)


def test_urls_files_pages_and_directories_install_and_the_lock_names_no_server(project, mirror, tmp_path):
    remote, local = make_value_wheel("remote", "1.0", 1, requires=["nested"]), make_value_wheel("local", "1.0", 2)
    mirror.files[f"/direct/{remote.file}"] = remote.data
    for directory, wheel in (("my wheels", local), ("flat", make_value_wheel("nested", "1.0", 3, requires=["six"]))):
        Path(directory).mkdir()
        Path(directory, wheel.file).write_bytes(wheel.data)
    versions = {"1.0+pt29cu128": 4, "1.0+pt29cu130": 0, "2.0+pt210cu128": 0, "1.0+pt29cpu": 0}
    page = publish_page(mirror, "/page.html", *(make_value_wheel("paged", *item) for item in versions.items()))
    pypi = [f"remote @ {mirror.url}/direct/{remote.file}", f"./my wheels/{local.file}", "paged"]
    project.write(TORCH_RECIPE, pypi=pypi, **{"find-links": [page, "flat"]})
    project.create()
    names = ("remote", "local", "nested", "paged")
    assert [read_module_value(project.prefix, name) for name in names] == ["1", "2", "3", "4"]
    assert "127.0.0.1" not in project.lock.read_text()
    assert "six" in project.read_pins()
    assert not [name for name in names if mirror.get_requested_paths(f"/pypi/{name}/")]

    shutil.rmtree(get_cache_root())
    assert f"/direct/{remote.file}" in api.export(format="pylock").text
    api.pack(output="env.pack", gpus=["9.0"], locked=True)
    shutil.rmtree("flat")
    api.create_from_pack("env.pack", prefix=tmp_path / "other", verify=False)
    assert read_module_value(tmp_path / "other", "nested") == "3"


def test_a_replaced_file_is_refused_until_it_is_upgraded(project, mirror):
    project.write(
        pypi=["paged"], **{"find-links": [publish_page(mirror, "/p.html", make_value_wheel("paged", "1", 1))]}
    )
    api.lock()
    shutil.rmtree(get_cache_root())
    publish_page(mirror, "/p.html", make_value_wheel("paged", "1", 2))
    with pytest.raises(api.ResourceError, match="has the sha256"):
        project.create()
    api.lock(upgrade_packages=["paged"])
    project.create()
    assert read_module_value(project.prefix, "paged") == "2"


def test_an_index_with_several_builds_gives_the_one_for_the_stack(project, mirror):
    builds = ("2.1+pt29cu128", "2.1+pt29cu130", "2.2+pt210cu128")
    mirror.add_wheels("pypi", *(make_wheel("scatter", version) for version in builds), make_wheel("late", builds[2]))
    project.write(TORCH_RECIPE, pypi=["scatter"])
    api.lock()
    assert project.read_pins()["scatter"] == "2.1+pt29cu128"
    project.write(TORCH_RECIPE, pypi=["late"])
    with pytest.raises(api.RefusedError, match="`late` has no build for this stack"):
        api.lock()


def test_the_metadata_of_the_newest_release_steers_an_open_torch(project, mirror):
    mirror.add_wheels("pypi", make_wheel("engine", "0.1"), make_wheel("engine", "0.9", requires=["torch==2.9.1"]))
    project.write(f'[stack]\npython = "{PYTHON}"\ntorch = "*"\n', pypi=["engine"])
    api.lock()
    assert (project.read_pins()["engine"], project.read_pins()["torch"]) == ("0.9", "2.9.1")


def test_the_solver_receives_the_toolkit_constraints(project, mirror):
    compilers = (make_wheel("nvidia-cuda-nvcc", version) for version in ("13.0.88", "13.2.51"))
    bindings = (make_wheel("cuda-python", version) for version in ("12.9.0", "13.0.0", "14.0.0"))
    mirror.add_wheels("pypi", *compilers, *bindings, make_wheel("plugin", "1", requires=["nvidia-cuda-nvcc>=13"]))
    project.write(CUDA_RECIPE.replace("12.8", "13.0"), pypi=["plugin", "cuda-python"])
    api.lock()
    assert (project.read_pins()["nvidia-cuda-nvcc"], project.read_pins()["cuda-python"]) == ("13.0.88", "13.0.0")


def test_init_moves_a_page_to_the_selected_stack(project):
    project.recipe.unlink()
    Path("requirements.txt").write_text("-f https://example.org/wheels/torch-1.13/cu117/repo.html\ntorch\ngraphs")
    api.init("requirements.txt", gpus=["12.0"], offline=True)
    links = tomllib.loads(project.recipe.read_text())["dependencies"]["find-links"]
    assert links == ["https://example.org/wheels/torch-2.8/cu128/repo.html"]


def test_no_lock_mixes_cuda_major_versions_or_torch_releases(project, mirror):
    generator = random.Random(13)
    runtimes = ("nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime")
    needs = [[], *([name] for name in runtimes), ["torch==2.9.1"], ["torch>=2.10"]]
    for index in range(8):
        mirror.add_wheels("pypi", make_wheel(f"p{index}", "0.1"))
        for version in range(1, 4):
            local = generator.choice(["", "", "+pt29cu128", "+pt29cu130", "+pt216cu132", "+cu12torch2.9cxx11abiFALSE"])
            mirror.add_wheels("pypi", make_wheel(f"p{index}", f"{version}{local}", requires=generator.choice(needs)))
    locked_count = 0
    for _ in range(20):
        stack = generator.choice(
            [TORCH_RECIPE, CUDA_RECIPE, OPEN_RECIPE, f'[stack]\npython = "{PYTHON}"\ntorch = "<2.10"\n']
        )
        project.write(stack, pypi=[f"p{index}" for index in generator.sample(range(8), 2)])
        try:
            api.lock(upgrade=True)
        except api.RefusedError:
            continue
        locked_count += 1
        locked = read_lock(project.lock).platforms["linux-64"]
        targets = [parse_local_version(wheel.version) for wheel in locked.wheels]
        versions = [locked.stack.cuda, *(target.cuda for target in targets if target.cuda)]
        versions += [wheel.version for wheel in locked.wheels if wheel.name in runtimes]
        assert len({version.partition(".")[0] for version in versions}) == 1, project.recipe.read_text()
        torch = locked.stack.torch and locked.stack.torch.rpartition(".")[0]
        assert {target.torch for target in targets} <= {None, torch}, project.recipe.read_text()
    assert locked_count >= 10


def test_an_open_python_steps_down_instead_of_an_old_release(project, mirror):
    tag = "cp{0}-cp{0}-manylinux_2_17_x86_64".format(PYTHON.replace(".", ""))
    mirror.add_wheels("pypi", make_wheel("kernels", "0.1"), make_wheel("kernels", "0.9", tag=tag))
    mirror.add_conda("conda-forge", make_conda_package("python", "3.12.0", build="0_cpython"))
    project.write('[stack]\npython = "<3.13"\ncuda = "12.8"\n', pypi=["kernels"])
    api.lock()
    assert (project.read_pins()["kernels"], project.read_pins()["python"]) == ("0.9", f"{PYTHON}.0")


def test_undeclared_bounds_and_libraries_are_added(project, mirror):
    arrays = (make_wheel("numpy", version) for version in ("2.5.5", "2.6.0"))
    mirror.add_wheels(
        "pypi", *arrays, make_wheel("tensorflow", "2.22.1", requires=["numpy"]), make_wheel("cupy-cuda12x", "14")
    )
    project.write(pypi=["tensorflow", "cupy-cuda12x"])
    api.lock()
    assert project.read_pins()["numpy"] == "2.5.5"
    assert "cuda-nvrtc" in project.read_pins()
