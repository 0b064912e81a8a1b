"""`init --from DIR`: against `lock`, and in a tree with a million data files."""

import os
import shutil

from benchmarks.measure import PROVISION, Side, compare
from benchmarks.scale import publish_packages
from tests.support import fake_stack
from tests.support.mirror import Mirror
from tests.support.projects import write_files

REQUIREMENT_COUNT = 100
DATA_DIRECTORY_COUNT = 1000  # of 1,000 files each
SETUP = "from torch.utils.cpp_extension import CUDAExtension\nsetup(name='ops', ext_modules=[CUDAExtension('ops', [])])"


def measure_repository(temp_directory, runs):
    with Mirror() as mirror:
        fake_stack.populate_mirror(mirror)
        publish_packages(mirror, REQUIREMENT_COUNT)
        variables = mirror.get_variables(temp_directory / "repository")
        requirements = ["torch==2.9.1", *(f"w{number}" for number in range(REQUIREMENT_COUNT))]
        files = {
            "requirements.txt": "\n".join(requirements),
            "README.md": f"conda create -n demo python={fake_stack.PYTHON}",
            "models/ops/setup.py": SETUP,
        }

        def make_side(name, directory, output_name, *argv):
            output_path = write_files(temp_directory / directory, files) / output_name
            return Side(name, [[PROVISION, *argv]], output_path.parent, variables, lambda: output_path.unlink(True))

        init = ("provision.toml", "init", "--from", ".", "--gpu", "9.0")
        sides = [make_side("init --from .", "small", *init), make_side("lock", "small", "provision.lock", "lock")]
        for side in sides:  # warms the cache
            side.run()
        compare(f"{REQUIREMENT_COUNT} requirements, warm cache", sides[::-1], 3 * runs)

        large_side = make_side("with a million data files", "large", *init)
        for index in range(DATA_DIRECTORY_COUNT):
            (directory := large_side.cwd / f"data/scene{index}").mkdir(parents=True)
            (directory / "0.png").touch()
            for number in range(1, 1000):
                os.link(directory / "0.png", directory / f"{number}.png")
        compare("init --from .", [sides[0], large_side], runs)
        shutil.rmtree(large_side.cwd)
