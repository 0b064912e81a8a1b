import os
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

pytest_plugins = ["tests.support.fixtures"]
# Before any fixture moves HOME or points the settings at a loopback mirror.
# No test contacts a maker's wheel host: without a loopback mirror, the lookup finds nothing.
os.environ["PROVISION_WHEEL_MIRROR"] = Path(__file__).with_name("no-wheels").as_uri()
REAL_VARIABLES = dict(os.environ)


def run_provision(*argv, cwd=None, env=None, **options):
    command = [sys.executable, "-m", "provision", *map(str, argv)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, **options)


@pytest.fixture
def provision(tmp_path):
    """Runs the command, in the test's directory."""
    return lambda *argv, cwd=tmp_path, **options: run_provision(*argv, cwd=cwd, **options)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """One directory for all of pytest-xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def real_variables(shared_directory):
    """Variables that reach the real conda-forge and PyPI, through one cache for the whole run."""
    return {"PROVISION_CACHE_DIR": str(shared_directory / "cache"), **REAL_VARIABLES}


@pytest.fixture(scope="session")
def real_prefix(shared_directory, real_variables) -> Path:
    """`cuda-12.8` for GPU 9.0, from real packages. Tests must not change it."""
    prefix = shared_directory / "real"
    with filelock.FileLock(shared_directory / "real.lock"):
        created = run_provision("create", "cuda-12.8", "--gpu", "9.0", "--prefix", prefix, env=real_variables)
    assert created.returncode == 0, created.stdout + created.stderr
    return prefix


@pytest.fixture
def machine(monkeypatch):
    """A function that gives this process a driver and GPUs, by faking NVML."""
    import pynvml

    def set_machine(driver, *architectures):
        answers = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: driver,
            "nvmlDeviceGetCount": lambda: len(architectures),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetName": lambda index: "Test GPU",
            "nvmlDeviceGetMemoryInfo": lambda index: pynvml.c_nvmlMemory_t(total=1 << 33),
            "nvmlDeviceGetCudaComputeCapability": lambda index: tuple(map(int, architectures[index].split("."))),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answer)

    return set_machine


@pytest.fixture
def project(mirror, tmp_path, monkeypatch):
    from tests.support.environments import Project

    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
