"""The commands that should feel instant, against `python -c pass`."""

import subprocess
import sys

from benchmarks.measure import PROVISION, Side, compare


def start_up(temp_directory, runs):
    (directory := temp_directory / "startup").mkdir()
    (directory / "provision.toml").write_text('[stack]\ncuda = "12.8"\n[target]\ngpus = ["9.0"]\n')
    (directory / "open.toml").write_text(
        '[stack]\ntorch = "*"\n[target]\nplatforms = ["linux-64", "linux-aarch64", "win-64"]'
    )
    subprocess.run([PROVISION, "create"], cwd=directory, check=True, capture_output=True)
    commands = ["--help", "plan", "plan open.toml", "create", "lock --check", "list", "run -- true"]
    sides = [Side("python -c pass", [[sys.executable, "-c", "pass"]], directory)]
    sides += [Side(argv, [[PROVISION, *argv.split()]], directory) for argv in commands]
    sides += [Side("api.plan()", [[sys.executable, "-c", "from provision import api; api.plan()"]], directory)]
    compare("Start-up", sides, 30)
