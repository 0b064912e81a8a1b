"""Public failure reports are refused or avoided, and stacks that are known to work are accepted."""

import json
from pathlib import Path

import pytest

from provision.compat import properties
from provision.compat.check import check_compatibility
from provision.compat.stack import Compiler, Stack
from tests.support.recipes import plan_recipe

REPORTS = [
    json.loads(line) for line in (Path(__file__).parents[1] / "data/failure-cases.jsonl").read_text().splitlines()
]
STL_FLAG = "-D_ALLOW_COMPILER_AND_STL_VERSION_MISMATCH"
# Reports name some compilers loosely. That snapshot of clang had the header that 14.0.0 was released with.
RELEASES = {"msvc (Visual Studio 2026)": "msvc 19.50", "clang 15 (March 2022 snapshot)": "clang 14.0.0"}


def parse_compiler(text):
    return text and Compiler(family=RELEASES.get(text, text).split()[0], version=RELEASES.get(text, text).split()[1])


def make_stack(report):
    stated = dict(report["stack"])
    if report["kind"] == "clang-too-old" and "cuda_compiler" not in stated:
        stated["cuda_compiler"] = stated.pop("compiler")
    torch, _, variant = stated.get("torch", "").partition("+")
    return Stack(
        platform={"linux": "linux-64", "windows": "win-64"}.get(stated.get("os")),
        python=stated.get("python"),
        cuda=stated.get("cuda"),
        compiler=parse_compiler(stated.get("compiler")),
        cuda_compiler=parse_compiler(stated.get("cuda_compiler")),
        torch=torch or None,
        torch_variant=variant or None,
        gpus=(stated["gpu_arch"],) if "gpu_arch" in stated else (),
        driver=stated.get("driver"),
        projects=(stated["package"],) if "package" in stated else (),
    )


@pytest.mark.parametrize(
    "report", [report for report in REPORTS if report["predictable"]], ids=lambda entry: entry["id"]
)
def test_predictable_report_is_refused_for_its_cause_or_avoided(report):
    stack = make_stack(report)
    if report["id"] == "clang-cuda101-stl1002":
        assert STL_FLAG in properties.get_cuda_flags(stack)
    elif report["id"] == "sparseshifts-sm86-cuda110":
        assert properties.get_target_architectures(stack) == ("8.0",)  # which nvcc 11.0 compiles, and that GPU runs
    else:
        assert report["kind"] in [conflict.kind for conflict in check_compatibility(stack).conflicts]


def get_outcome(stack, platform="linux-64"):
    platform_plan = plan_recipe("[stack]\n" + stack.replace("; ", "\n"), platform)
    return platform_plan.platforms[platform], platform_plan.conflicts


@pytest.mark.parametrize("project", ["projects = ['pytorch3d==0.7.3']", "[extensions]; pytorch3d = '0.7.3'"])
def test_old_pytorch3d_is_refused_on_cuda_12_1_and_steered_otherwise(project):
    _, conflicts = get_outcome(f"cuda = '12.1'; torch = '*'; {project}")
    assert conflicts[0].kind == "cub-thrust-api-change"
    assert conflicts[0].fix == 'set `cuda = "11.8"`, or use `pytorch3d==0.7.5`'
    choice, _ = get_outcome(f"torch = '*'; {project}")
    assert (choice.status, choice.cuda, choice.torch) == ("known good", "11.7", "2.0.1")


@pytest.mark.parametrize("cuda", ["11.3", "11.4"])
@pytest.mark.parametrize("torch", ["1.9", "1.10"])
def test_pytorch3d_with_msvc_19_29_names_the_toolset_that_works(cuda, torch):
    stack = f"cuda = '{cuda}'; torch = '{torch}'; projects = ['pytorch3d']"
    _, [conflict] = get_outcome(f"{stack}; compiler = 'msvc 19.29'", "win-64")
    assert conflict.kind == "nvcc-parse-bug"
    assert conflict.fix.startswith('install toolset 14.28 and set `compiler = "msvc 19.28"`')
    assert get_outcome(stack, "win-64")[0].compiler == "msvc 19.28"


@pytest.mark.parametrize("project", ["cutlass==3.5.0", "cutlass==3.5.1", "xformers==0.0.27.post2", "xformers==0.0.29"])
def test_cutlass_3_5_with_msvc_19_41_is_refused_on_12_6_and_steered_to_12_4(project):
    stack = f"compiler = 'msvc 19.41'; projects = ['{project}']"
    _, [conflict] = get_outcome(f"{stack}; cuda = '12.6'", "win-64")
    assert conflict.kind == "nvcc-parse-bug"
    assert conflict.fix.startswith('set `cuda = "12.4"`')
    assert get_outcome(stack, "win-64")[0].cuda == "12.4"
    assert get_outcome(f"{stack}; torch = '*'", "win-64")[0].torch_variant == "cu124"


def test_clang_on_windows_gets_the_stl_flag_unless_its_own_header_is_broken():
    stack = "cuda = '11.5'; compiler = 'msvc 19.29'; cuda-compiler = "
    choice, conflicts = get_outcome(stack + "'clang 14.0.6'", "win-64")
    assert not conflicts
    assert STL_FLAG in choice.cuda_flags
    assert [conflict.kind for conflict in get_outcome(stack + "'clang 14.0.0'", "win-64")[1]] == ["clang-too-old"]
    assert STL_FLAG not in get_outcome("cuda = '11.5'; cuda-compiler = 'clang 14'")[0].cuda_flags


@pytest.mark.parametrize(
    ("platform", "stack"),
    [
        # The reports' own fixes.
        ("linux-64", "cuda = '11.8'; torch = '2.0'; projects = ['pytorch3d==0.7.3']"),
        ("linux-64", "cuda = '12.1'; torch = '2.1'; projects = ['pytorch3d==0.7.5']"),
        ("win-64", "cuda = '11.4'; torch = '1.10'; compiler = 'msvc 19.28'; projects = ['pytorch3d']"),
        ("win-64", "cuda = '12.4.1'; compiler = 'msvc 19.41'; projects = ['cutlass==3.5.0']"),
        ("win-64", "cuda = '12.4.1'; compiler = 'msvc 19.44'"),
        ("linux-64", "cuda = '11.7'; compiler = 'gcc 11'"),
        ("linux-64", "cuda = '12.1'; torch = '2.1.0+cu121'; projects = ['apex']"),
        ("linux-64", "cuda = '11.8'; projects = ['MinkowskiEngine']"),
        ("linux-64", "torch = '2.7+cu128'; [target]; gpus = ['12.0']; driver = '590.48.01'"),
        # Next to a refused one.
        ("linux-64", "cuda = '12.6'; projects = ['cutlass==3.5.0']"),
        ("win-64", "cuda = '12.6'; torch = '2.7'; compiler = 'msvc 19.41'; projects = ['xformers==0.0.30']"),
        ("win-64", "cuda = '12.6'; compiler = 'msvc 19.41'"),
        ("win-64", "cuda = '12.3'; compiler = 'msvc 19.39'"),
        ("linux-64", "cuda = '11.5'; compiler = 'gcc 10'"),
        ("linux-64", "cuda = '12.1'; compiler = 'gcc 12'"),
        ("linux-64", "cuda = '12.3'; torch = '2.1.0+cu121'"),
        # Stacks that projects ship.
        ("linux-64", "python = '3.9'; torch = '1.13.1'; cuda = '11.7'; compiler = 'gcc 9'; [target]; gpus = ['8.9']"),
        ("win-64", "python = '3.8'; torch = '2.1.2+cu118'; compiler = 'msvc 19.29'"),
        ("linux-64", "python = '3.10'; torch = '2.4'; cuda = '12.4'; [target]; driver = '535'; gpus = ['7.0', '9.0a']"),
        ("linux-64", "torch = '2.9'; cuda = '12.8'; compiler = 'gcc 13'; projects = ['pytorch3d==0.7.9']"),
        ("linux-aarch64", "torch = '2.9'; cuda = '13.0'; [target]; gpus = ['12.1']"),
    ],
)
def test_stack_known_to_work_is_accepted(platform, stack):
    choice, conflicts = get_outcome(stack, platform)
    assert (choice.status, conflicts, choice.unverified) == ("known good", (), ())
