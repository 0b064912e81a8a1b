"""The framework probes' results, with a fake JAX. A real one needs a GPU."""

import os
import sys

import pytest

from provision.probes.frameworks import check_frameworks

FAKE_JAX = """\
import types
numpy = types.SimpleNamespace(arange=range)
devices, device_put = lambda kind: [kind], lambda values, device: values
jit = lambda function: lambda values: types.SimpleNamespace(tolist=lambda: [{} for value in values])
"""


@pytest.mark.parametrize(
    ("source", "has_gpu", "status", "detail"),
    [
        (FAKE_JAX.format("function(value)"), True, "passed", "its kernel gave the right values on GPU 0"),
        (FAKE_JAX.format("function(value) + (value == 7)"), True, "failed", "its kernel computed 1 values wrongly"),
        (FAKE_JAX.format("1 / 0"), True, "failed", "its kernel failed: ZeroDivisionError: division by zero"),
        (FAKE_JAX.format("1 / 0"), False, "skipped", "imports, not run: there is no usable GPU"),
        ("raise ImportError('no plugin')", False, "failed", "it does not import: ImportError: no plugin"),
    ],
)
def test_only_right_values_pass(tmp_path, source, has_gpu, status, detail):
    (tmp_path / "jax.py").write_text(source)
    variables = {**os.environ, "PYTHONPATH": str(tmp_path)}
    (check,) = check_frameworks(sys.executable, ["jax", "jax-cuda13-plugin", "tensorflow"], variables, has_gpu=has_gpu)
    assert (check.name, check.status, check.detail) == ("JAX", status, detail)
