"""Runs a kernel through each installed GPU framework besides torch."""

import re
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from provision.explain import explain_text
from provision.host.scripts import STANDALONE_DIRECTORY, run_script
from provision.utils.checks import Check
from provision.utils.redact import redact_secrets

# Name -> its module, and the patterns of the distributions that its GPU support consists of.
_FRAMEWORKS = {
    "CuPy": ("cupy", ["cupy(-cuda.*)?"]),
    "JAX": ("jax", ["jax", r"jax-cuda\d+-plugin"]),
    "TensorFlow": ("tensorflow", ["tensorflow", "nvidia-cuda-nvcc-cu12"]),
    "Triton": ("triton", ["triton", "torch"]),
    "numba-cuda": ("numba.cuda", ["numba-cuda"]),
}


def check_frameworks(
    python: str | Path,
    distributions: Collection[str],
    variables: Mapping[str, str],
    *,
    has_gpu: bool,
    timeout: float = 300,
) -> Iterator[Check]:
    """One process at a time, since a GPU may be in exclusive mode."""
    for name, (module, patterns) in _FRAMEWORKS.items():
        if all(any(re.fullmatch(pattern, distribution) for distribution in distributions) for pattern in patterns):
            yield _check_framework(name, module, python, variables, has_gpu, timeout)


def _check_framework(
    name: str, module: str, python: str | Path, variables: Mapping[str, str], has_gpu: bool, timeout: float
) -> Check:
    with tempfile.TemporaryDirectory() as directory:
        settings = dict.fromkeys(("CUPY_CACHE_DIR", "TRITON_CACHE_DIR", "KERAS_HOME"), directory)
        settings |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        result = run_script(
            [python, "-B"],
            STANDALONE_DIRECTORY / "framework_probes.py",
            {"module": module, "has_gpu": has_gpu},
            env={**variables, **settings},
            cwd=Path(directory),
            timeout=timeout,
        )
    if not result.process.ok:
        output = redact_secrets(result.process.output.strip())
        error = "it timed out" if result.process.timed_out else output.rpartition("\n")[2][:400]
        step = "its kernel failed" if result.records.get("imported") else "it does not import"
        fix = next((cause.fix for cause in explain_text(output)), None)
        return Check(
            name=name, status="failed", detail=f"{step}: {error or f'exit status {result.process.status}'}", fix=fix
        )
    if "wrong_count" not in result.records:
        reason = "it does not support this GPU" if has_gpu else "there is no usable GPU"
        return Check(name=name, status="skipped", detail=f"imports, not run: {reason}")
    if count := result.records["wrong_count"]:
        return Check(name=name, status="failed", detail=f"its kernel computed {count} values wrongly")
    return Check(name=name, status="passed", detail="its kernel gave the right values on GPU 0", code="ran-on-gpu")
