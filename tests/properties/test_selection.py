"""For any recipe: the selected stack is compatible and satisfies the recipe, and each suggested fix works."""

import re

import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from provision.compat import properties, rules
from provision.compat.check import check_compatibility
from provision.compat.plan import create_plan
from provision.compat.selection import list_torch_releases, select_stack
from provision.utils.architectures import can_run_on
from provision.utils.platforms import PLATFORMS
from provision.utils.versions import get_major_version, get_release_series, matches_constraint
from tests.support.recipes import make_request

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)


def generate_constraints(known, *odd):
    versions = st.sampled_from([*known, *odd])
    return versions | versions.map(">={}".format) | versions.map("<{}".format) | st.just("*")


def generate_compilers(*families):
    return st.sampled_from(families).flatmap(
        lambda family: st.sampled_from([family, *(f"{family} {name}" for name in rules.load_parts()[family].versions)])
    )


def generate_subsets(values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=2, unique=True)


STACKS = {
    "python": generate_constraints(rules.load_parts()["python"].versions, "3.6"),
    "cuda": generate_constraints(rules.load_toolkits(), "12.7", "12.4.0", "14.0"),
    "torch": generate_constraints([*rules.load_torch_series(), *list_torch_releases()], "1.8", "2.17")
    | st.sampled_from(["2.1+cu118", "2.9+cu121", "2.6+cpu"]),
    "compiler": generate_compilers("gcc", "clang", "msvc"),
    "cuda-compiler": generate_compilers("clang"),
    "cuda-channel": st.sampled_from(["nvidia", "conda-forge"]),
    "projects": generate_subsets(["pytorch3d==0.7.3", "cutlass==3.5.0", "xformers==0.0.30", "apex", "minkowskiengine"]),
}
TARGETS = {
    "gpus": generate_subsets(["3.7", "6.1", "7.0", "7.5", "8.6", "8.9", "9.0a", "10.0", "12.0", "12.1"]),
    "driver": st.sampled_from(["440", "470.82", "535.54", "570", "580.95.05"]),
}
recipes = st.fixed_dictionaries(
    {
        "stack": st.fixed_dictionaries({}, optional=STACKS),
        "target": st.fixed_dictionaries({}, optional=TARGETS),
        "dependencies": st.fixed_dictionaries(
            {}, optional={"pypi": generate_subsets(["numpy>=2", "torchvision==0.16.2"])}
        ),
    }
)
platforms = st.sampled_from(list(PLATFORMS))


@seeded
@given(recipes, platforms)
def test_a_chosen_stack_passes_the_compatibility_check_and_honours_the_recipe(recipe, platform):
    request = make_request(tomli_w.dumps(recipe), platform)
    stack = select_stack(request, only_working=True)
    if not stack:
        assert check_compatibility(select_stack(request)).conflicts
        return
    assert not check_compatibility(stack).conflicts
    assert bool(stack.torch) == ("torch" in recipe["stack"])
    for part in ("python", "cuda", "torch"):
        assert not getattr(request.stack, part) or matches_constraint(
            getattr(stack, part), getattr(request.stack, part)
        )
    for part in ("compiler", "cuda_compiler"):
        if compiler := getattr(request.stack, part):
            assert getattr(stack, part).family == compiler.family
            assert matches_constraint(getattr(stack, part).version, compiler.version)
    if stack.torch:
        assert get_major_version(stack.cuda) == get_major_version(stack.torch_cuda)
        assert get_release_series(stack.cuda) == stack.torch_cuda or request.stack.cuda not in (None, "*")
    for gpu in request.gpus:
        assert any(can_run_on(code, gpu) for code in properties.get_target_architectures(stack))


def apply_fix(fix, recipe):
    """The recipe as a user edits it who does what the fix says."""
    stack, target, dependencies = (dict(recipe[table]) for table in ("stack", "target", "dependencies"))
    for change in re.split(r" and (?=set|use|drop|build|update|install)", fix):
        named = re.findall(r"`([^`]+)`", change)
        if setting := re.search(r'`([\w-]+) = "(.*)"`', change):
            (target if setting[1] == "driver" else stack)[setting[1]] = setting[2]
        elif change.startswith("use"):
            stack["projects"] = [named[0] if entry[:6] == named[0][:6] else entry for entry in stack["projects"]]
        elif change.startswith("drop the version"):
            dependencies["pypi"] = [entry for entry in dependencies["pypi"] if entry not in named]
        elif change.startswith("build for another GPU"):
            target["gpus"] = [entry for entry in target["gpus"] if entry not in named]
        elif "environment of its own" in change:
            stack["projects"] = [entry for entry in stack["projects"] if entry not in named]
    return {"stack": stack, "target": target, "dependencies": dependencies}


@settings(seeded, max_examples=120)
@given(recipes, platforms)
def test_every_suggested_fix_is_accepted(recipe, platform):
    plan_result = create_plan([make_request(tomli_w.dumps(recipe), platform)])
    assert plan_result.ok == (not plan_result.conflicts)
    for fix in {fix for conflict in plan_result.conflicts for fix in conflict.fix.split(", or ")}:
        fixed = create_plan([make_request(tomli_w.dumps(apply_fix(fix, recipe)), platform)])
        assert fixed.platforms[platform].status == ("unverified" if "(unverified)" in fix else "known good"), fix
