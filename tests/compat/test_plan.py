"""What the chooser fills in, and what it says when nothing fits."""

import pytest

from provision.compat import properties
from provision.compat.stack import Stack
from tests.support.recipes import plan_recipe

INDEXES = properties.PYTORCH_INDEXES


def plan_stack(stack, platform="linux-64"):
    return plan_recipe("[stack]\n" + stack.replace("; ", "\n"), platform)


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ("", {"cuda": "13.2", "compiler": "gcc 15", "python": "3.15", "torch": None}),
        ("cuda = '11'", {"cuda": "11.8", "cuda_channel": "nvidia", "compiler": "gcc 11"}),
        ("cuda = '12.0'", {"cuda_channel": "conda-forge"}),
        ("cuda = '12.4'", {"compiler": "gcc 12"}),
        ("cuda = '12.4'; cuda-channel = 'nvidia'", {"compiler": "gcc 13"}),
        ("cuda = '11.5'", {"compiler": "gcc 10"}),
        ("cuda = '11.4.0'", {"cuda": "11.4.0", "compiler": "gcc 9"}),
        ("cuda = '12.1.105'", {"cuda": "12.1.1"}),
        ("cuda = '>=12.4,<12.6.2'", {"cuda": "12.6.1"}),
        ("python = '3.12.0'", {"python": "3.12.0"}),
        ("torch = '2.1'", {"torch": "2.1.2", "cuda": "12.1", "compiler": "gcc 11", "python": "3.11"}),
        ("torch = '2.1'", {"bounds": ("numpy<2", "setuptools<70"), "torch_index": "pypi"}),
        ("torch = '2.1.0+cu118'", {"torch": "2.1.0", "cuda": "11.8", "torch_index": f"{INDEXES}/cu118"}),
        ("torch = '>=2.4,<2.8'", {"torch": "2.7.1", "torch_variant": "cu126"}),
        ("torch = '*'; cuda = '12.8'", {"torch": "2.11.0", "torch_variant": "cu128"}),
        ("torch = '*'; python = '3.8'", {"torch": "2.4.1"}),
        ("torch = '*'; [target]; driver = '470'", {"torch": "2.7.1", "cuda": "11.8"}),
        ("torch = '*'; [target]; gpus = ['6.1']", {"torch": "2.14.1", "cuda": "12.6"}),
        ("torch = '1.13'; [target]; gpus = ['8.9']", {"architectures": ("8.6",)}),
        ("torch = '*'; [dependencies]; pypi = ['torchvision==0.16.2']", {"torch": "2.1.2"}),
        ("cuda-compiler = 'clang'", {"cuda": "13.2", "cuda_compiler": "clang 23"}),
        ("cuda-compiler = 'clang 21'", {"cuda": "12.9"}),
        ("cuda-compiler = 'clang 14'", {"cuda": "11.5", "compiler": "gcc 10"}),
        ("torch = '*'; projects = ['pytorch3d==0.7.9']", {"torch": "2.12.1"}),
    ],
)
def test_open_parts_get_the_newest_known_good_combination(stack, expected):
    choice = plan_stack(stack).platforms["linux-64"]
    assert choice.status == "known good"
    assert {key: getattr(choice, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("platform", "torch", "index"),
    [
        ("linux-64", "2.9", "pypi"),
        ("win-64", "2.9+cu128", f"{INDEXES}/cu128"),
        ("linux-aarch64", "2.10+cu128", f"{INDEXES}/cu128"),
        ("linux-aarch64", "2.11", "pypi"),
    ],
)
def test_pypi_has_cuda_only_on_some_platforms(platform, torch, index):
    assert plan_stack(f"torch = '{torch}'", platform).platforms[platform].torch_index == index


@pytest.mark.parametrize(
    ("platform", "stack", "kind", "fix"),
    [
        ("linux-64", "cuda = '10.2'", "toolkit-unavailable", 'set `cuda = "11.3"`'),
        (
            "linux-64",
            "cuda = '11.8'; cuda-channel = 'conda-forge'",
            "toolkit-unavailable",
            'set `cuda-channel = "nvidia"`',
        ),
        ("linux-64", "cuda = '12.7'", "no-such-release", 'set `cuda = "12.8"`'),
        ("linux-64", "cuda = '12.1'; compiler = 'gcc 13'", "gcc-too-new", 'set `compiler = "gcc 12"`'),
        (
            "linux-64",
            "torch = '2.1'; compiler = 'gcc 12'; cuda = '12.1'",
            "nvcc-parse-bug",
            'set `compiler = "gcc 11"`',
        ),
        ("linux-64", "torch = '2.9'; cuda = '11.8'", "nvcc-torch-mismatch", 'set `cuda = "12.6"`'),
        ("linux-64", "torch = '2.1'; python = '3.13'", "no-such-build", 'set `python = "3.11"`'),
        ("linux-64", "torch = '2.9+cpu'", "cpu-only-torch", 'set `torch = "2.9"`'),
        ("linux-64", "torch = '2.5'; [target]; gpus = ['12.0']", "no-kernel-image", 'set `torch = "2.7"`'),
        ("linux-64", "cuda = '13.0'; [target]; gpus = ['7.0']", "arch-unsupported-by-nvcc", 'set `cuda = "12.9"`'),
        ("linux-64", "cuda = '13.0'; [target]; driver = '550'", "driver-too-old", 'set `cuda = "12.9"`'),
        ("linux-64", "torch = '2.1'; [dependencies]; pypi = ['numpy>=2']", "numpy2-abi", 'set `torch = "2.3"`'),
        ("linux-64", "cuda = '13.0'; cuda-compiler = 'clang 21'", "clang-too-old", 'set `cuda-compiler = "clang 22"`'),
        ("linux-64", "compiler = 'msvc'", "host-compiler-unsupported", 'set `compiler = "gcc 15"`'),
        ("win-64", "cuda = '12.3'; compiler = 'msvc 19.40'", "msvc-too-new", "install toolset 14.39 and set"),
        ("win-64", "cuda = '12.8'; compiler = 'msvc 19.51'", "msvc-too-new", "install toolset 14.44 and set"),
    ],
)
def test_conflict_leads_with_the_smallest_known_good_change(platform, stack, kind, fix):
    platform_plan = plan_stack(stack, platform)
    assert not platform_plan.ok
    assert platform_plan.conflicts[0].kind == kind
    assert platform_plan.conflicts[0].fix.startswith(fix)
    assert all(conflict.source for conflict in platform_plan.conflicts)


def test_a_driver_too_old_for_anything_is_compared_with_the_least_demanding_stack():
    [conflict] = plan_stack("torch = '*'; [target]; driver = '418'").conflicts
    assert conflict.message == "CUDA 11.8 needs driver 450.80.02 or later, not 418"


@pytest.mark.parametrize("stack", ["cuda = '13.9'", "cuda = '12.8.2'", "torch = '2.17'", "python = '3.16'"])
def test_a_release_newer_than_the_data_is_unverified(stack):
    platform_plan = plan_stack(stack)
    assert platform_plan.ok
    assert platform_plan.platforms["linux-64"].status == "unverified"


def test_each_choice_has_its_reason():
    reasons = plan_stack("torch = '2.1'; [target]; driver = '525.85'").platforms["linux-64"].reasons
    assert reasons["torch"] == "the recipe names it"
    assert reasons["python"].endswith("torch 2.1.2 has wheels for Python 3.8 to 3.11, not 3.12")
    assert "cannot parse the pybind11" in reasons["compiler"]
    assert reasons["cuda"].endswith("built with CUDA 12.1; driver 525.85 runs its machine code, though not its PTX")


@pytest.mark.parametrize(
    ("torch", "variant", "standard", "abi"),
    [("2.0.1", "cu118", 14, 0), ("2.6.0", "cu124", 17, 0), ("2.6.0", "cu126", 17, 1), ("2.13.0", "cu130", 20, 1)],
)
def test_cxx_standard_and_abi_follow_the_wheel(torch, variant, standard, abi):
    stack = Stack(platform="linux-64", torch=torch, torch_variant=variant)
    assert (properties.get_cxx_standard(stack), properties.get_cxx11_abi(stack)) == (standard, abi)
