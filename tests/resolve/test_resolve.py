"""Locking against a loopback mirror: what goes where, what is kept, and what is refused."""

import hashlib

import pytest

from provision.compat.plan import ConflictError
from provision.lock.file import format_lock
from provision.utils.errors import InputError, RefusedError, ResourceError
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_sdist, make_wheel
from tests.support.fake_stack import CUDA_RECIPE, PYTHON, TORCH_RECIPE
from tests.support.mirror import Mirror
from tests.support.recipes import get_locked_versions, lock_recipe

OPEN = f'[stack]\npython = "{PYTHON}"\n'
CU126 = f'{OPEN}torch = "2.9+cu126"\n'


def lock_linux(text, **options):
    return lock_recipe(text, **options).platforms["linux-64"]


def make_dependent_package(**lists):
    return "[dependencies]\n" + "".join(f"{key} = {value!r}\n" for key, value in lists.items())


def make_pure_package(name, version, *depends):
    files = {f"site-packages/{name}.py": ""}
    return make_conda_package(name, version, files, subdir="noarch", noarch="python", depends=["python", *depends])


def test_three_platforms_each_get_their_own_sources(mirror):
    platforms = lock_recipe(TORCH_RECIPE, "linux-64", "linux-aarch64", "win-64").platforms
    torches = {
        name: next(wheel for wheel in locked.wheels if wheel.name == "torch") for name, locked in platforms.items()
    }
    assert {name: (torche.index, torche.file.rpartition("-")[2]) for name, torche in torches.items()} == {
        "linux-64": ("pypi", "manylinux_2_28_x86_64.whl"),
        "linux-aarch64": ("pytorch-cu128", "manylinux_2_28_aarch64.whl"),
        "win-64": ("pytorch-cu128", "win_amd64.whl"),
    }
    assert [name for name, locked in platforms.items() if "libcublas-dev" in get_locked_versions(locked)] == ["win-64"]
    assert get_locked_versions(platforms["linux-aarch64"])["sysroot_linux-aarch64"] == "2.28"
    assert not any("gcc" in name for name in get_locked_versions(platforms["win-64"]))


def test_a_lock_names_no_server_and_is_the_same_behind_another_mirror(mirror, use_mirror):
    text = format_lock(lock_recipe(CU126))
    with Mirror() as other:
        fake_stack.populate_mirror(other)
        other.login = ("user", "p@ss:word")
        use_mirror(other)
        assert format_lock(lock_recipe(CU126)) == text
        assert other.get_requested_paths("/whl/cu126/torch/")
    assert "://" not in text


def test_a_conflict_is_found_before_the_network_is_touched(mirror):
    with pytest.raises(ConflictError, match=r"MSVC 19\.51"):
        lock_recipe(f'{CUDA_RECIPE}[windows.stack]\ncompiler = "msvc 19.51"', "linux-64", "win-64")
    assert mirror.requests == []


def test_only_a_library_that_the_wheels_lack_comes_from_conda(mirror):
    versions = get_locked_versions(lock_linux(f'{TORCH_RECIPE}cuda-libraries = ["cudnn", "npp"]'))
    assert {name for name in versions if name.startswith("lib") or name == "cudnn"} == {"libnpp", "libnpp-dev"}


def test_a_library_that_the_platform_lacks_is_refused(mirror):
    with pytest.raises(RefusedError, match="nccl does not exist"):
        lock_recipe(f'{CUDA_RECIPE}cuda-libraries = ["nccl"]', "win-64")


def test_the_family_follows_torch_even_when_only_another_package_needs_it(mirror):
    mirror.add_wheels(
        "pypi", make_wheel("timm", "1.0", requires=["torchvision", "torchaudio"]), make_wheel("torchaudio", "2.11.0")
    )
    versions = get_locked_versions(lock_linux(CU126 + make_dependent_package(pypi=["timm"])))
    assert (versions["torchvision"], versions["torchaudio"]) == ("0.24.1+cu126", "2.9.1+cu126")
    assert (
        get_locked_versions(lock_linux(TORCH_RECIPE + make_dependent_package(pypi=["timm"])))["torchaudio"] == "2.9.1"
    )


def test_stale_copies_on_a_torch_index_are_never_seen(mirror):
    mirror.add_wheels("pytorch-cu126", make_wheel("setuptools", "70.2.0"), make_wheel("filelock", "3.0"))
    versions = get_locked_versions(lock_linux(CU126))
    assert (versions["setuptools"], versions["filelock"]) == ("84.2.1", "4.7.0")
    assert set(mirror.get_requested_paths("^/whl/.*/$")) == {"/whl/cu126/torch/"}


def test_a_wheel_without_hash_or_metadata_is_hashed_here(mirror):
    torch = fake_stack.make_torch_wheel("2.9.1+cu126", "12.6", "py3-none-any")
    mirror.remove_packages("/whl/cu126/files/torch-")
    mirror.add_wheels("pytorch-cu126", torch, hashes=False, metadata=False)
    locked = next(wheel for wheel in lock_linux(CU126).wheels if wheel.name == "torch")
    assert locked.sha256 == hashlib.sha256(torch.data).hexdigest()


def test_a_cpu_wheel_on_a_cuda_index_is_not_taken(mirror):
    mirror.remove_packages("/whl/cu126/files/torch-")
    mirror.add_wheels("pytorch-cu126", fake_stack.make_torch_wheel("2.9.1", None, "py3-none-any", libraries=False))
    with pytest.raises(RefusedError, match=r"torch==2\.9\.1\+cu126"):
        lock_recipe(CU126)


def test_a_project_absent_from_a_torch_index_is_reported(mirror):
    mirror.remove_packages("/whl/cu126/files/torchaudio")
    with pytest.raises(RefusedError, match="torchaudio") as refusal:
        lock_recipe(CU126 + make_dependent_package(pypi=["torchaudio"]))
    assert "pytorch-cu126" in refusal.value.hint


def test_a_private_name_is_looked_up_only_on_its_index(mirror):
    mirror.add_wheels("corp", make_wheel("inhouse", "1.0"))
    mirror.add_wheels("pypi", make_wheel("inhouse", "99.0"), make_wheel("app", "1.0", requires=["inhouse"]))
    indexes = f'indexes.corp = {{ url = "{mirror.index_url("corp")}", packages = ["inhouse"] }}'
    assert (
        get_locked_versions(lock_linux(CUDA_RECIPE + make_dependent_package(pypi=["app"]) + indexes))["inhouse"]
        == "1.0"
    )
    assert not mirror.get_requested_paths("/pypi/inhouse")


def test_a_torch_newer_than_the_data_is_read_from_its_metadata_and_stays_on_pypi(mirror):
    mirror.add_wheels("pypi", fake_stack.make_torch_wheel("2.30.0", "13.0", "py3-none-any"))
    events, text = [], f'{OPEN}torch = "2.30"'
    first = lock_recipe(text, listener=events.append)
    stack = first.platforms["linux-64"].stack
    assert (stack.torch, stack.torch_variant, stack.cuda) == ("2.30.0", "cu130", "13.0")
    assert any(getattr(event, "text", "").startswith("unverified: torch 2.30.0") for event in events)
    assert lock_recipe(text, previous=first) == first


def test_an_update_newer_than_the_data_is_read_from_the_channel(mirror):
    with pytest.raises(RefusedError, match=r"conda-forge has no CUDA 12\.8\.2"):
        lock_recipe(f'{OPEN}cuda = "12.8.2"')
    mirror.add_conda(
        "conda-forge",
        *fake_stack.make_toolkit_packages("12.8.95", "linux-64"),
        *fake_stack.make_toolkit_packages("12.8.99", "linux-64"),
    )
    mirror.add_conda("conda-forge", make_conda_package("cuda-compiler", "12.8.2", depends=["cuda-nvcc 12.8.95.*"]))
    assert get_locked_versions(lock_linux(f'{OPEN}cuda = "12.8.2"'))["cuda-nvcc-impl"] == "12.8.95"


@pytest.mark.parametrize(
    ("dependencies", "message"),
    [
        (make_dependent_package(conda=["pytorch"]), "`pytorch` would bring a torch"),
        (make_dependent_package(conda=["old-app"]), "`cudatoolkit`, needed by `old-app`, would bring a second toolkit"),
        (make_dependent_package(pypi=["torchvision"]), "need torch, and the stack has none"),
        (
            make_dependent_package(pypi=["nvidia-cuda-runtime"]),
            "nvidia-cuda-runtime 13.0.1 would bring a second toolkit",
        ),
    ],
)
def test_a_second_torch_or_toolkit_is_refused(mirror, dependencies, message):
    mirror.add_conda(
        "conda-forge",
        make_conda_package("old-app", "1", depends=["cudatoolkit"]),
        make_conda_package("cudatoolkit", "11.8"),
    )
    with pytest.raises(ConflictError, match=message):
        lock_recipe(CUDA_RECIPE + dependencies)


def test_what_conda_installs_is_not_installed_again_as_a_wheel(mirror):
    packages = (
        make_pure_package("six", "1.18.0"),
        make_pure_package("legacy", "2.0"),
        make_conda_package("ninja", "1.12.1"),
    )
    mirror.add_conda("conda-forge", *packages)
    mirror.add_wheels("pypi", make_wheel("app", "1.0", requires=["six", "legacy"]), make_sdist("legacy", "2.0"))
    locked = lock_linux(CUDA_RECIPE + make_dependent_package(conda=["six", "legacy", "ninja"], pypi=["app"]))
    assert [wheel.name for wheel in locked.wheels] == ["app", "pip", "setuptools", "wheel"]
    with pytest.raises(RefusedError, match="six"):
        lock_recipe(CUDA_RECIPE + make_dependent_package(conda=["six"], pypi=["six<1.17"]))


@pytest.fixture
def conda_brings_numpy(mirror):
    pure = {"subdir": "noarch", "noarch": "python"}
    numpys = [make_conda_package("numpy", entry, depends=["python"], **pure) for entry in ("1.25.0", "2.6.0")]
    mirror.add_conda("conda-forge", *numpys, make_conda_package("scipy", "1", depends=["python", "numpy"], **pure))
    mirror.add_wheels("pypi", make_wheel("numpy", "1.25.0"), make_wheel("legacy", "1", requires=["numpy<1.26"]))
    return f'{CUDA_RECIPE}[dependencies]\nconda = ["scipy"]\n'


@pytest.mark.parametrize("requirement", ["numpy==1.25.0", "numpy<2", "legacy"])
def test_a_package_that_conda_brings_obeys_the_wheels_bounds(conda_brings_numpy, requirement):
    locked = lock_recipe(f'{conda_brings_numpy}pypi = ["{requirement}"]').platforms["linux-64"]
    assert get_locked_versions(locked)["numpy"] == "1.25.0"
    assert "numpy" not in [wheel.name for wheel in locked.wheels]


def test_a_bound_that_conda_cannot_meet_says_who_brings_the_package(conda_brings_numpy):
    with pytest.raises(RefusedError, match=r"conda packages bring numpy 2\.6\.0"):
        lock_recipe(f'{conda_brings_numpy}pypi = ["numpy==1.26.4"]')


def test_the_bounds_of_old_torch_hold_for_conda_and_for_wheels(mirror):
    mirror.add_conda("conda-forge", *fake_stack.make_toolkit_packages("12.1.105", "linux-64"))
    mirror.add_conda("conda-forge", make_pure_package("scipy", "1.14", "numpy"))
    mirror.add_conda("conda-forge", make_pure_package("numpy", "1.26.3"), make_pure_package("numpy", "2.3.0"))
    mirror.add_wheels(
        "pypi", fake_stack.make_torch_wheel("2.1.2", "12.1", "py3-none-any"), *fake_stack.make_cuda_wheels("12.1")
    )
    text = f'{OPEN}torch = "2.1"\n'
    versions = get_locked_versions(lock_linux(text + make_dependent_package(pypi=["numpy"])))
    assert (versions["numpy"], versions["setuptools"], versions["gxx_impl_linux-64"]) == ("1.26.4", "69.5.1", "11.4.0")
    assert get_locked_versions(lock_linux(text + make_dependent_package(conda=["scipy"])))["numpy"] == "1.26.3"


def test_an_sdist_is_locked_even_where_a_pre_release_would_avoid_it(mirror):
    legacy = make_sdist("legacy", "2.0", {"setup.py": ""})
    mirror.add_wheels("pypi", make_wheel("app", "1.3", requires=["legacy"]), make_wheel("app", "1.4rc1"), legacy)
    lock = lock_recipe(CUDA_RECIPE + make_dependent_package(pypi=["app"]))
    assert get_locked_versions(lock.platforms["linux-64"])["app"] == "1.3"
    assert [(extension.name, extension.implicit) for extension in lock.extensions["linux-64"]] == [("legacy", True)]


def test_a_package_that_has_only_pre_releases_is_locked(mirror):
    mirror.add_wheels("pypi", make_wheel("app", "1.0", requires=["beta"]), make_wheel("beta", "0.5b1"))
    assert get_locked_versions(lock_linux(CUDA_RECIPE + make_dependent_package(pypi=["app"])))["beta"] == "0.5b1"


def test_a_wheel_for_a_newer_glibc_is_selected_only_without_an_alternative(mirror):
    old, new = (f"py3-none-manylinux_2_{minor}_x86_64" for minor in (17, 35))
    mirror.add_wheels(
        "pypi", make_wheel("both", "1", tag=old), make_wheel("both", "1", tag=new), make_wheel("late", "1", tag=new)
    )
    mirror.add_wheels("pypi", make_sdist("late", "1"))
    assert lock_linux(CUDA_RECIPE + make_dependent_package(pypi=["both"])).glibc == "2.28"
    assert lock_linux(CUDA_RECIPE + make_dependent_package(pypi=["late"])).glibc == "2.35"


def test_a_range_finer_than_a_series_is_honoured(mirror):
    mirror.add_conda(
        "conda-forge", fake_stack.make_python_package(f"{PYTHON}.4"), fake_stack.make_python_package(f"{PYTHON}.9")
    )
    versions = lock_linux(f'[stack]\npython = ">={PYTHON},<{PYTHON}.5"\ncuda = "12.8"')
    assert get_locked_versions(versions)["python"] == f"{PYTHON}.4"


@pytest.mark.parametrize(("clang", "gcc"), [("14", "9.5.0"), ("19", "14.4.0")])
def test_clang_as_host_compiler_gets_a_cxx_library_that_it_can_find(mirror, clang, gcc):
    mirror.add_conda("conda-forge", make_conda_package("clangxx", f"{clang}.0.6"))
    assert get_locked_versions(lock_linux(f'{CUDA_RECIPE}compiler = "clang {clang}"'))["gxx_impl_linux-64"] == gcc


def test_the_clang_that_the_channel_has_is_checked_again(mirror):
    mirror.add_conda(
        "conda-forge", make_conda_package("clangxx", "22.1.0"), *fake_stack.make_toolkit_packages("13.2.51", "linux-64")
    )
    with pytest.raises(ConflictError, match=r"clang 22\.1\.0 cannot read the headers of CUDA 13\.2"):
        lock_recipe(f'{OPEN}cuda = "13.2"\ncuda-compiler = "clang 22"')


def test_only_a_named_msvc_binds_the_toolset(mirror):
    assert lock_recipe(CUDA_RECIPE, "win-64").platforms["win-64"].stack.toolsets is None
    assert (
        lock_recipe(f'{CUDA_RECIPE}compiler = "msvc <19.40"', "win-64").platforms["win-64"].stack.toolsets == "<19.40"
    )


def test_pins_stay_until_they_are_upgraded(mirror):
    mirror.remove_packages(r"/pypi/.*-(2\.9\.1|0\.24\.1)-")
    first = lock_recipe(f'{OPEN}torch = "2.9.0"\n' + make_dependent_package(pypi=["six"]))
    fake_stack.populate_mirror(mirror)
    mirror.add_conda("conda-forge", fake_stack.make_python_package(f"{PYTHON}.9"))
    mirror.add_wheels("pypi", make_wheel("six", "1.18.0"))
    wider = f'{OPEN}torch = "2.9"\n' + make_dependent_package(pypi=["six", "numpy"])

    def list_pins(**options):
        versions = get_locked_versions(lock_linux(wider, **options))
        return versions["torch"], versions["six"], versions["python"]

    assert list_pins(previous=first) == ("2.9.0", "1.17.0", f"{PYTHON}.0")
    assert list_pins(previous=first, upgrade=frozenset({"six"})) == ("2.9.0", "1.18.0", f"{PYTHON}.0")
    assert list_pins(previous=first, upgrade=frozenset({"torch", "python"})) == ("2.9.1", "1.17.0", f"{PYTHON}.9")


def test_exclude_newer_covers_conda_and_pypi_and_spares_the_dateless_torch_index(mirror):
    in_2025 = {"timestamp": 1748779200000}  # noon on 1 June
    mirror.add_conda("conda-forge", make_conda_package("tool", "1"), make_conda_package("tool", "2", **in_2025))
    mirror.add_wheels("pypi", make_wheel("six", "1.18.0"), uploaded="2025-06-01T12:00:00Z")
    for date, expected in (("2025-05-31", ("1", "1.17.0")), ("2025-06-01", ("2", "1.18.0"))):
        versions = get_locked_versions(
            lock_linux(CU126 + make_dependent_package(conda=["tool"], pypi=["six"]), exclude_newer=date)
        )
        assert (versions["tool"], versions["six"]) == expected
    with pytest.raises(InputError, match="not a date"):
        lock_recipe(CU126, exclude_newer="last week")


def test_offline_locks_from_the_cache_alone(mirror):
    with pytest.raises(ResourceError) as failure:
        lock_recipe(TORCH_RECIPE, offline=True)
    assert "--offline" in failure.value.hint
    online = lock_recipe(TORCH_RECIPE)
    mirror.requests.clear()
    assert lock_recipe(TORCH_RECIPE, offline=True) == online
    assert mirror.requests == []


@pytest.mark.parametrize("fault", ["stall", "truncate", 500])
def test_a_passing_fault_in_a_channel_index_is_overcome(mirror, monkeypatch, fault):
    monkeypatch.setenv("PROVISION_STALL_SECONDS", "1")
    mirror.fail("linux-64/repodata.json$", fault, times=1)
    assert get_locked_versions(lock_linux(CUDA_RECIPE))["cuda-nvcc-impl"] == "12.8.93"
    assert fault in [seen.fault for seen in mirror.requests]


@pytest.mark.parametrize(("path", "fault"), [("repodata.json$", "html"), ("repodata.json$", 403), ("/pypi/pip/", 403)])
def test_a_lasting_fault_is_network_trouble_and_not_a_conflict(mirror, path, fault):
    mirror.fail(path, fault)
    with pytest.raises(ResourceError):
        lock_recipe(CUDA_RECIPE)


def test_a_missing_channel_or_package_is_reported(mirror):
    with pytest.raises(ResourceError, match=r"nvidia/label/cuda-11\.8\.0"):
        lock_recipe(f'{OPEN}cuda = "11.8"')
    with pytest.raises(RefusedError, match=r"conda-forge has no CUDA 12\.9 for linux-64"):
        lock_recipe(f'{OPEN}cuda = "12.9"')
    with pytest.raises(RefusedError, match="no-such-tool"):
        lock_recipe(CUDA_RECIPE + make_dependent_package(conda=["no-such-tool"]))
