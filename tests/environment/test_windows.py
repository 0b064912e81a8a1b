"""The Windows logic that needs no Windows. `tests/platforms` runs the rest."""

from pathlib import Path

import pytest

from provision.compat.plan import ConflictError
from provision.compat.stack import Compiler, Stack
from provision.conda.install import install_conda
from provision.environment.windows import link_toolkit, list_linked_files, select_toolset
from provision.host.msvc import Toolset, find_installed_toolsets
from provision.utils.errors import RefusedError
from provision.utils.events import ignore_event
from tests.support.archives import make_conda_package
from tests.support.fake_stack import PYTHON
from tests.support.real_records import add_nvidia_channel
from tests.support.recipes import lock_recipe
from tests.support.visual_studio import create_visual_studio, get_vswhere_path

TOOLSETS = ("14.51.36231", "14.44.35207", "14.39.33519", "14.29.30133")


def list_toolsets(*versions):
    return [Toolset(version=version, installation=Path("VS")) for version in versions]


def make_stack(cuda, msvc, **parts):
    return Stack(platform="win-64", cuda=cuda, compiler=Compiler(family="msvc", version=msvc), **parts)


def test_toolsets_of_every_installation_are_found_newest_first(tmp_path):
    old, new = (
        create_visual_studio(tmp_path / "2019", "14.29.30133"),
        create_visual_studio(tmp_path / "Büro 22", *TOOLSETS[1:3]),
    )
    (new / "VC/Tools/MSVC/14.40.33807/include").mkdir(parents=True)  # left behind by an update
    environ = {"PROGRAMFILES(X86)": str(tmp_path)}
    assert find_installed_toolsets(environ) == []
    vswhere = get_vswhere_path(tmp_path)
    vswhere.write_text(f"#!/bin/sh\nprintf '%s\\r\\n' '{old}' '{new}'\n")
    vswhere.chmod(0o755)
    described = [(toolset.compiler, toolset.installation) for toolset in find_installed_toolsets(environ)]
    assert described == [("19.44.35207", new), ("19.39.33519", new), ("19.29.30133", old)]
    vswhere.write_text("#!/bin/sh\necho Error 0x57; exit 87\n")
    with pytest.raises(RefusedError, match="Error 0x57"):
        find_installed_toolsets(environ)


@pytest.mark.parametrize(
    ("locked", "expected"),
    [
        (make_stack("13.2", "19.51"), "14.51.36231"),
        (make_stack("12.8", "19.44"), "14.44.35207"),
        (make_stack("12.8", "19.43"), "14.44.35207"),
        (make_stack("12.8", "19.39"), "14.39.33519"),
        (make_stack("12.8", "19.38", toolsets="<19.39"), "14.29.30133"),
        (make_stack("12.8", "19.38", toolsets="<=19.39"), "14.39.33519"),
        (make_stack("12.1", "19.38"), "14.39.33519"),
        (make_stack("11.5", "19.28"), "14.29.30133"),
    ],
)
def test_the_locked_toolset_is_taken_else_the_newest_that_fits(locked, expected):
    assert select_toolset(locked, list_toolsets(*TOOLSETS)).version == expected


@pytest.mark.parametrize(
    ("locked", "installed", "reason"),
    [
        (make_stack("12.1", "19.39"), (), "no MSVC toolset is installed"),
        (make_stack("12.1", "19.39"), TOOLSETS[:2], "nvcc accepts up to 19.39"),
        (make_stack("12.8", "19.38", toolsets="19.38"), TOOLSETS[1:], "the recipe asks for `msvc 19.38`"),
        (
            make_stack("11.3", "19.28", torch="1.10.2", projects=("pytorch3d",)),
            TOOLSETS[3:],
            "cannot parse the pybind11",
        ),
    ],
)
def test_without_a_fitting_toolset_the_one_to_install_is_reported(locked, installed, reason):
    with pytest.raises(ConflictError, match=reason) as refusal:
        select_toolset(locked, list_toolsets(*installed))
    assert f"build tools v14.{locked.compiler.version[3:]}:" in refusal.value.hint


def list_view_files(prefix, cuda, extra=""):
    text = f'[stack]\npython = "{PYTHON}"\ncuda = "{cuda}"\n{extra}'
    install_conda(lock_recipe(text, "win-64").platforms["win-64"].conda, prefix, "win-64", ignore_event)
    link_toolkit(prefix, prefix / "cuda")
    return {path.relative_to(prefix / "cuda").as_posix() for path in (prefix / "cuda").rglob("*") if path.is_file()}


@pytest.mark.parametrize(("cuda", "cub"), [("11.8", "cub"), ("12.8", "cub"), ("13.0", "cccl/cub")])
def test_every_era_gets_the_layout_that_torch_expects(mirror, tmp_path, cuda, cub):
    add_nvidia_channel(mirror)
    files = list_view_files(tmp_path, cuda, 'cuda-libraries = ["cublas"]')
    assert files >= {
        "bin/nvcc.exe",
        "bin/crt/link.stub",
        "nvvm/bin/cicc.exe",
        "lib/x64/cudart.lib",
        "lib/x64/cublas.lib",
    }
    assert files >= {"include/cuda_runtime.h", "include/crt/host_config.h", f"include/{cub}/version.cuh"}
    assert {Path(file.path) for file in list_linked_files(tmp_path)} == {tmp_path / "cuda" / name for name in files}
    assert (tmp_path / "cuda/bin/nvcc.exe").stat().st_nlink > 1
    [packaged] = set(tmp_path.rglob("nvcc.profile")) - {tmp_path / "cuda/bin/nvcc.profile"}
    assert "lib/x64" in (tmp_path / "cuda/bin/nvcc.profile").read_text()
    assert "lib/x64" not in packaged.read_text()


def test_a_change_of_release_leaves_nothing_of_the_old_and_all_of_the_users(mirror, tmp_path):
    mirror.add_conda("conda-forge", make_conda_package("zlib", "1", {"Library/include/zlib.h": ""}, subdir="win-64"))
    list_view_files(tmp_path, "12.8", 'cuda-libraries = ["cublas"]')
    (tmp_path / "cuda/include/mine.h").touch()
    files = list_view_files(tmp_path, "13.0", '[dependencies]\nconda = ["zlib"]')
    assert not files & {"lib/x64/cublas.lib", "include/cub/version.cuh", "include/zlib.h"}
    assert "include/mine.h" in files
    assert "13000" in (tmp_path / "cuda/include/cuda.h").read_text()
