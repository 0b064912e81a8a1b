"""The rule data agrees with the real records and with itself."""

import itertools
import json
import re
import runpy

import pytest

from provision.compat import properties, rules
from provision.compat.check import check_compatibility
from provision.compat.packages import load_package_rules
from provision.compat.plan import create_plan
from provision.compat.request import Assumptions, make_stack_request
from provision.compat.stack import Stack
from provision.lock.file import read_lock
from provision.recipe.find import read_builtin_recipes
from provision.recipe.parse import CUDA_LIBRARIES
from provision.utils.architectures import format_sm_number
from provision.utils.versions import get_release_series, parse_version
from tests.support.real_records import DATA, load_nvidia_archives, load_torch_wheels

INSTALLED = json.loads((DATA / "installed-toolkits.json").read_text())
PLATFORM_OF = {"x86_64": "linux-64", "aarch64": "linux-aarch64", "amd64": "win-64"}


def list_versions(name):
    return {
        (parse_version(row["version"]).public, row["variant"], platform, f"3.{python[3:]}")
        for row in load_torch_wheels()
        for ending, platform in PLATFORM_OF.items()
        for python in row["pythons"].split()
        if row["name"] == name and row["platform"].endswith(ending)
    }


def list_candidates():
    """Every torch build that one could ask for, through the last release in the records."""
    releases = [name for known in rules.load_torch_series().values() for name in known.releases]
    variants = {row["variant"] for row in load_torch_wheels()} - {"-"}
    pythons = rules.load_parts()["python"].versions
    for key in itertools.product(releases, variants, PLATFORM_OF.values(), pythons):
        if parse_version(key[0]) < parse_version("2.11"):
            yield key, check_compatibility(Stack(torch=key[0], torch_variant=key[1], platform=key[2], python=key[3]))


def test_the_compatibility_check_accepts_exactly_the_torch_wheels_that_exist():
    wheels = list_versions("torch")
    assert (
        sorted(key for key, compatibility in list_candidates() if (key in wheels) == bool(compatibility.conflicts))
        == []
    )


def test_a_known_good_torch_has_its_family_on_x86():
    for name in ("torchvision", "torchaudio"):
        wheels = list_versions(name)
        specs = [
            (rules.find_torch_series(key[0]).releases[key[0]][name], *key[1:])
            for key, compatibility in list_candidates()
            if compatibility.status == "known good" and key[2] != "linux-aarch64"
        ]
        assert len(specs) > 400
        assert [key for key in specs if not wheels & {key, (key[0], "-", *key[2:])}] == []


def test_nvcc_versions_and_gcc_caps_are_those_of_the_nvidia_channel():
    records = [(channel, entry.record) for channel, derived, entry in load_nvidia_archives() if not derived]
    labelled = {(name.rpartition("-")[2], entry["version"]) for name, entry in records if entry["name"] == "cuda-nvcc"}
    labelled = {(release, nvcc) for release, nvcc in labelled if release != "nvidia"}
    assert labelled == {(name, rules.find_toolkit(name).updates[name]) for name in ("11.3.0", "11.8.0", "12.4.0")}
    caps = {
        get_release_series(entry["version"]): int(re.search(r"<(\d+)", spec)[1]) - 1
        for _, entry in records
        for spec in entry.get("constrains", ())
        if spec.startswith("gcc_impl")
    }
    assert caps == {release: rules.find_toolkit(release).channels["nvidia"] for release in ("12.6", "12.8")}


def assert_gates_agree(host_config, toolkit):
    def read_macro(pattern):
        return int(re.search(rf"#if.*{pattern} (\d+)", host_config)[1])

    assert (toolkit.gcc[1], toolkit.clang) == (read_macro("__GNUC__ >"), read_macro("__clang_major__ >=") - 1)
    assert [int(entry.replace(".", "")) for entry in toolkit.msvc] == [
        read_macro("_MSC_VER <"),
        read_macro("_MSC_VER >=") - 1,
    ]


@pytest.mark.parametrize("release", INSTALLED)
def test_the_data_agrees_with_what_was_read_from_an_installed_toolkit(release):
    installed_toolkit, toolkit = INSTALLED[release], rules.load_toolkits()[release]
    assert_gates_agree("\n".join(installed_toolkit["host_config"]), toolkit)
    assert (
        toolkit.cub == f"{installed_toolkit['cub_version'] // 100000}.{installed_toolkit['cub_version'] // 100 % 1000}"
    )
    codes = {
        f"sm_{format_sm_number(name)}"
        for name in properties.list_compilable_architectures(Stack(cuda=release))
        if name[-1].isdigit()
    }
    assert codes == set(installed_toolkit["gpu_codes"].split())


@pytest.mark.real
def test_the_data_agrees_with_a_real_host_config(real_prefix):
    assert_gates_agree((real_prefix / "cuda/include/crt/host_config.h").read_text(), rules.load_toolkits()["12.8"])


@pytest.mark.parametrize("recipe", read_builtin_recipes(), ids=lambda recipe: recipe.name)
def test_a_built_in_recipe_is_known_good_and_its_lock_is_current(recipe):
    installed_toolkit = create_plan(
        make_stack_request(name, recipe.get_platform_spec(name), Assumptions()) for name in recipe.platforms
    )
    assert {choice.status for choice in installed_toolkit.platforms.values()} == {"known good"}
    if recipe.lock_path.exists():
        lock = read_lock(recipe.lock_path)
        assert (lock.recipe_digest, lock.assumed) == (recipe.compute_digest(), Assumptions())
        assert {check_compatibility(locked.stack).status for locked in lock.platforms.values()} == {"known good"}


def test_the_manual_page_is_current():
    writer = runpy.run_path(str(DATA.parent.parent / "docs/write_compatibility.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["render_page"](), "run `python docs/write_compatibility.py`"


def test_recipes_can_name_every_library():
    assert set(load_package_rules().library) == set(CUDA_LIBRARIES)


def test_every_rule_has_a_source_and_only_known_placeholders():
    known = rules.load_known_failures()
    for rule in (*known.failure, *known.bound, *known.workaround):
        assert rule.source
        text = getattr(rule, "message", "") + getattr(rule, "advice", "")
        assert set(re.findall(r"{(\w+)}", text)) <= {*Stack.__struct_fields__, "torch_cuda", "project"}
