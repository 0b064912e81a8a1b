"""Ten times the dependencies, and a slow link, on a loopback mirror."""

import random
import shutil

from benchmarks.measure import PROVISION, Side, compare
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_wheel
from tests.support.mirror import Mirror

TYPICAL_PACKAGE_COUNT = 30
LINK_SECONDS = 5


def measure_scaling(temp_directory, runs):
    with Mirror() as mirror:
        fake_stack.populate_mirror(mirror)
        publish_packages(mirror, 10 * TYPICAL_PACKAGE_COUNT)
        directory = temp_directory / "scale"
        variables = mirror.get_variables(directory)

        def make_side(count, argv, name=""):
            conda, pypi = ([f"{kind}{number}" for number in range(count)] for kind in "cw")
            recipe = directory / f"{count}.toml"
            recipe.write_text(f"{fake_stack.TORCH_RECIPE}[dependencies]\nconda = {conda}\npypi = {pypi}\n")

            def reset_project():
                recipe.with_suffix(".lock").unlink(missing_ok=True)
                for made in ("cache", ".provision"):
                    shutil.rmtree(directory / made, ignore_errors=True)

            command = [PROVISION, *argv.split(), recipe]
            return Side(name or f"{2 * count} dependencies", [command], directory, variables, reset_project)

        creating = "create --no-verify --gpu 9.0"
        compare(
            "Cold lock", [make_side(TYPICAL_PACKAGE_COUNT, "lock"), make_side(10 * TYPICAL_PACKAGE_COUNT, "lock")], runs
        )
        compare(
            "Cold create",
            [make_side(TYPICAL_PACKAGE_COUNT, creating), make_side(10 * TYPICAL_PACKAGE_COUNT, creating)],
            runs,
        )
        mirror.fail(r"cuda-nvcc-tools.*\.conda$|/torch-.*\.whl$", "throttle", seconds=LINK_SECONDS)
        compare(
            f"Cold create, when a conda package and a wheel each take {LINK_SECONDS} s",
            [make_side(TYPICAL_PACKAGE_COUNT, creating)],
            runs,
        )


def publish_packages(mirror, count):
    """Five versions of each, which need up to three of the earlier ones."""
    pick = random.Random(1)
    for number in range(count):
        for version in "12345":
            needs = pick.sample(range(number), min(number, 3))
            mirror.add_conda(
                "conda-forge", make_conda_package(f"c{number}", version, depends=[f"c{n} >=2" for n in needs])
            )
            mirror.add_wheels("pypi", make_wheel(f"w{number}", version, requires=[f"w{n}>=2" for n in needs]))
