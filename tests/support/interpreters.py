"""Real Python interpreters of fixed versions, so that results do not depend on the Python that runs pytest.

`python -m tests.support.interpreters 3.11 3.12` installs them from conda-forge; `make` does so during set-up.
"""

import sys
from pathlib import Path

from provision.host.machine import detect_machine
from provision.utils.events import ignore_event

INTERPRETER_DIRECTORY = Path(__file__).parents[2] / ".venv/pythons"


def get_interpreter(version):
    path = INTERPRETER_DIRECTORY / version / "bin/python"
    assert path.exists(), f"Python {version} is not installed in {INTERPRETER_DIRECTORY}: run `make test`"
    return path.resolve()


def install_interpreter(version):
    from provision.conda.install import install_conda
    from provision.conda.solve import CondaRequest, CondaSolver

    machine = detect_machine()
    request = CondaRequest(
        platform=machine.platform,
        channels=("conda-forge",),
        specs=(f"python {version}.* *_cpython", "pip", "setuptools", "wheel"),
        glibc=machine.glibc,
        cuda="",
    )
    install_conda(CondaSolver().solve(request), INTERPRETER_DIRECTORY / version, machine.platform, ignore_event)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        install_interpreter(argument)
