import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.real_packages import install_conda_specs, install_windows_wheels
from tests.support.wine import WINE, WINESERVER, Wine


@pytest.fixture(scope="session")
def wine(tmp_path_factory, real_variables):
    directory = tmp_path_factory.mktemp("wine")
    install_conda_specs(directory / "python", ["python 3.12.*"], real_variables, "win-64")
    install_windows_wheels(directory / "site", ["-r", Path(__file__).parents[2] / "pyproject.toml"], real_variables)
    result = Wine(directory)
    result.variables["WINEPATH"] = str(directory / "site/bin")
    # Wine's services would otherwise hold the first command's pipes open.
    quiet = {"env": result.variables, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    (directory / "wine").mkdir()
    subprocess.run([WINESERVER, "--persistent"], check=True, **quiet)
    subprocess.run([WINE, "wineboot"], check=True, **quiet)
    yield result
    subprocess.run([WINESERVER, "--kill"], **quiet)  # that of this Wine prefix alone
    shutil.rmtree(directory, ignore_errors=True)
