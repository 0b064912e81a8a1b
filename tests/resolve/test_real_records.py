"""Real rattler and uv against the nvidia channel and the PyTorch indexes, made from their real records."""

import subprocess

import pytest

from provision.compat.plan import ConflictError
from provision.compat.stack import Stack
from provision.conda.install import install_conda
from provision.conda.solve import CondaRequest, CondaSolver
from provision.lock.file import write_lock
from provision.resolve.consistency import check_conda_packages
from provision.utils.errors import RefusedError, ResourceError
from provision.utils.events import ignore_event
from provision.utils.versions import get_release_series
from tests.support.archives import make_conda_package, make_wheel
from tests.support.fake_stack import PYTHON
from tests.support.real_records import add_nvidia_channel, add_torch_index
from tests.support.recipes import get_locked_versions, lock_recipe
from tests.support.server import Server

LABEL = "nvidia/label/cuda-"
FAMILY = '[dependencies]\npypi = ["torchvision", "torchaudio"]\n'


@pytest.fixture
def other_host():
    with Server() as server:
        yield server


@pytest.fixture
def channel(mirror):
    add_nvidia_channel(mirror)
    return mirror


def make_recipe(cuda, torch=None):
    torch = f'torch = "{torch}"\n' if torch else ""
    return f'[stack]\npython = "{PYTHON}"\ncuda = "{cuda}"\ncuda-channel = "nvidia"\n{torch}'


def list_cuda_packages(locked):
    return [package for package in locked.conda if package.name.startswith(("cuda-", "libcu"))]


@pytest.mark.parametrize(
    ("cuda", "torch", "home", "nvcc", "cublas", "torchvision"),
    [
        ("11.8", "2.1.2+cu118", f"{LABEL}11.8.0", "11.8.89", "11.11.3.6", "0.16.2+cu118"),
        ("12.1", "2.5.1+cu121", f"{LABEL}12.1.1", "12.1.105", "12.1.3.1", "0.20.1+cu121"),
        ("12.4", "2.6.0+cu126", f"{LABEL}12.4.1", "12.4.131", "12.4.5.8", "0.21.0+cu126"),
        ("12.8", "2.6.0+cu126", "nvidia", "12.8.61", "12.8.4.1", "0.21.0+cu126"),
    ],
)
def test_locks_for_linux_and_windows_and_installs(
    channel, other_host, provision, tmp_path, cuda, torch, home, nvcc, cublas, torchvision
):
    variant = torch.partition("+")[2]
    add_torch_index(channel, variant, other_host)
    text = make_recipe(cuda, torch) + FAMILY
    made = lock_recipe(text, "linux-64", "win-64")
    platforms = made.platforms
    for locked in platforms.values():
        versions = get_locked_versions(locked)
        assert versions.get("cuda-nvcc", versions.get("cuda-nvcc-impl")) == nvcc
        assert (versions["torch"], versions["torchvision"], versions["torchaudio"]) == (torch, torchvision, torch)
        assert {entry.channel for entry in list_cuda_packages(locked)} == {home}
        assert {bool(entry.sha256) for entry in list_cuda_packages(locked)} == {home == "nvidia"}
        assert {
            get_release_series(package.version) for package in locked.conda if package.name.startswith("cuda-")
        } == {cuda}
        assert {wheel.name for wheel in locked.wheels if wheel.index != "pypi"} == {
            "torch",
            "torchvision",
            "torchaudio",
        }
    assert get_locked_versions(platforms["win-64"])["libcublas-dev"] == cublas
    # On Linux only torch 2.5.1 brings library wheels that belong to this nvcc.
    assert get_locked_versions(platforms["linux-64"]).get("libcublas-dev") == (None if cuda == "12.1" else cublas)
    assert {path.split("/")[3] for path in channel.get_requested_paths("^/whl/.*/$")} == {
        "torch",
        "torchvision",
        "torchaudio",
    }

    prefix = tmp_path / "env"
    (tmp_path / "provision.toml").write_text(text)
    write_lock(made, tmp_path / "provision.lock")
    created = provision("create", "--locked", "--no-verify", "--gpu", "8.6", "--prefix", prefix)
    assert created.returncode == 0, created.stderr
    assert f"V{nvcc}" in subprocess.check_output([prefix / "cuda/bin/nvcc", "--version"], text=True)
    assert (prefix / "cuda/include/cub/version.cuh").read_text().startswith(f"// {cuda}.")
    for name in ("include/cuda_runtime.h", "include/cublas_v2.h", "lib64/libcublas.so", "lib64/libcudart.so"):
        assert (prefix / "cuda" / name).is_file()
    script = "import torch, torchaudio; print(torch.__version__, torchaudio.__version__)"
    assert subprocess.check_output([prefix / "bin/python", "-c", script], text=True).split() == [torch, torch]
    assert other_host.get_requested_paths(r"torchaudio.*\.whl$")


def test_a_naive_solve_drifts_and_is_caught(mirror):
    add_nvidia_channel(mirror, derived=False)
    specs = ("cuda-nvcc 11.8.*", "cuda-cudart-dev 11.8.*")
    naive = CondaRequest(
        platform="linux-64",
        channels=("nvidia", "conda-forge"),
        specs=specs,
        constraints=("cuda-version 11.8.*",),
        glibc="2.28",
        cuda="11.8",
    )
    solved = CondaSolver().solve(naive)
    assert {entry.name: get_release_series(entry.version) for entry in solved} == {
        "cuda-nvcc": "11.8",
        "cuda-cudart-dev": "11.8",
        "cuda-cccl": "12.4",
        "cuda-cudart": "12.4",
    }
    with pytest.raises(ConflictError, match=r"mixed with cuda-cccl 12\.4\.127"):
        check_conda_packages(Stack(platform="linux-64", cuda="11.8", cuda_channel="nvidia"), solved)
    assert {
        get_release_series(entry.version)
        for entry in list_cuda_packages(lock_recipe(make_recipe("11.8")).platforms["linux-64"])
    } == {"11.8"}


def test_cuda_11_7_on_windows_cannot_be_locked_with_later_headers(channel, other_host):
    add_torch_index(channel, "cu117", other_host)
    text = make_recipe("11.7", "2.0.1+cu117") + 'projects = ["pytorch3d"]\n'
    channel.add_wheels("pypi", make_wheel("iopath", "0.1.10"))
    assert get_locked_versions(lock_recipe(text, "win-64").platforms["win-64"])["cuda-cudart-dev"] == "11.7.99"
    with pytest.raises(RefusedError, match="cuda-cudart-dev"):
        lock_recipe(text + '[dependencies]\nconda = ["nvidia::cuda-cudart-dev 12.1.*"]', "win-64")
    later = make_conda_package("cuda-cudart-dev", "11.8.89", subdir="win-64")
    channel.add_conda(f"{LABEL}11.7.1", later, sha256=False)
    with pytest.raises(ConflictError, match=r"mixed with cuda-cudart-dev 11\.8\.89") as refusal:
        lock_recipe(text, "win-64")
    assert refusal.value.conflicts[0].kind == "mixed-toolkit-components"


def test_cudnn_for_cuda_11_is_refused_with_a_way_out(channel):
    cudnn = make_conda_package("cudnn", "8.9.7", depends=["cudatoolkit 11.*"])
    channel.add_conda("conda-forge", cudnn, make_conda_package("cudatoolkit", "11.8.0"))
    with pytest.raises(ConflictError, match="second toolkit") as refusal:
        lock_recipe(make_recipe("11.8") + 'cuda-libraries = ["cudnn"]')
    assert "nvidia-cudnn-cu11" in refusal.value.hint


def test_the_oldest_label_has_other_names(channel):
    versions = get_locked_versions(
        lock_recipe(make_recipe("11.3.0") + 'cuda-libraries = ["cublas"]').platforms["linux-64"]
    )
    assert (versions["cuda-thrust"], versions["libcublas"]) == ("11.3.58", "11.4.2.10064")
    assert versions["gxx_impl_linux-64"] == "9.5.0"


def test_an_update_release_takes_its_own_label(channel):
    locked = lock_recipe(make_recipe("12.4.0")).platforms["linux-64"]
    assert {(entry.channel, entry.version) for entry in list_cuda_packages(locked)} == {(f"{LABEL}12.4.0", "12.4.99")}
    assert "cuda-cudart-static" in get_locked_versions(locked)


def test_a_library_of_the_unconstrained_era_does_not_fill_a_gap(channel):
    channel.remove_packages(r"libcublas(-dev)?-12\.8")
    with pytest.raises(ConflictError, match=r"libcublas 12\.4\.5\.8"):
        lock_recipe(make_recipe("12.8") + 'cuda-libraries = ["cublas"]')


def test_a_gap_in_a_label_is_not_filled_from_another_channel(channel):
    channel.remove_packages(f"{LABEL}12.1.1/.*cuda-cccl")
    channel.add_conda("conda-forge", make_conda_package("cuda-cccl", "12.1.109"))
    with pytest.raises(ConflictError, match=r"cuda-cccl 12\.1\.109 from conda-forge"):
        lock_recipe(make_recipe("12.1"))


def test_a_file_replaced_in_place_is_refused_until_it_is_locked_again(channel, tmp_path):
    first = lock_recipe(make_recipe("11.8"))
    replaced = make_conda_package("cuda-nvcc", "11.8.89", {"bin/nvcc": "other"}, suffix=".tar.bz2")
    channel.add_conda(f"{LABEL}11.8.0", replaced, sha256=False)
    with pytest.raises(ResourceError) as failure:
        install_conda(first.platforms["linux-64"].conda, tmp_path / "old", "linux-64", ignore_event)
    assert "provision lock" in failure.value.hint
    install_conda(
        lock_recipe(make_recipe("11.8"), previous=first).platforms["linux-64"].conda,
        tmp_path / "new",
        "linux-64",
        ignore_event,
    )
    assert (tmp_path / "new/bin/nvcc").read_text() == "other"


def test_arm_takes_cuda_wheels_that_lack_a_local_version(mirror, other_host):
    add_torch_index(mirror, "cu126", other_host)
    text = f'[stack]\npython = "{PYTHON}"\ntorch = "2.6"\n{FAMILY}'
    wheels = {wheel.name: wheel for wheel in lock_recipe(text, "linux-aarch64").platforms["linux-aarch64"].wheels}
    assert (wheels["torch"].version, wheels["torchvision"].version) == ("2.6.0+cu126", "0.21.0")
    assert wheels["torchvision"].index == "pytorch-cu126"
    assert wheels["torchvision"].file.endswith("linux_aarch64.whl")
