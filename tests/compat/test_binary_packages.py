"""Packages that were built for one CUDA or torch steer the stack."""

import pytest

from provision import api
from provision.compat.binary_packages import BinaryTarget, parse_local_version


@pytest.fixture
def plan_stack(tmp_path):
    def plan(stack, requirement):
        text = f'[stack]\n{stack}\n[target]\nplatforms = ["linux-64"]\ngpus = ["9.0"]\ndriver = "590"\n'
        (path := tmp_path / "provision.toml").write_text(f'{text}[dependencies]\npypi = ["{requirement}"]')
        return api.plan(path)

    return plan


@pytest.mark.parametrize(
    ("requirement", "major"),
    [("cupy-cuda12x", "12"), ("CuPy_cuda13x>=13", "13"), ("spconv-cu118", "11"), ("cuml-cu12", "12")],
)
def test_an_open_cuda_follows_the_package_name(plan_stack, requirement, major):
    assert plan_stack('torch = "*"', requirement).platforms["linux-64"].cuda.partition(".")[0] == major


@pytest.mark.parametrize(("requirement", "torch"), [("torchcodec==0.4.0", "2.7.1"), ("torchcodec<0.8", "2.8.0")])
def test_an_open_torch_follows_torchcodec(plan_stack, requirement, torch):
    assert plan_stack('torch = "*"', requirement).platforms["linux-64"].torch == torch


def test_a_conflict_with_a_named_cuda_is_refused(plan_stack):
    (conflict,) = plan_stack('cuda = "12.8"', "cupy-cuda13x").conflicts
    assert conflict.message == "cupy-cuda13x needs CUDA 13, not 12.8"
    assert conflict.fix == 'set `cuda = "13.0"`, or remove `cupy-cuda13x`'


@pytest.mark.parametrize(
    ("requirement", "major"),
    [
        ("jax[cuda12]", "12"),
        ("jax[tpu,cuda13-local]", "13"),
        ("tensorflow[and-cuda]", "12"),
        ("onnxruntime-gpu==1.20.1", "12"),
        ("cuda-python<13", "12"),
    ],
)
def test_an_open_cuda_follows_extras_and_versions(plan_stack, requirement, major):
    assert plan_stack("", requirement).platforms["linux-64"].cuda.partition(".")[0] == major


@pytest.mark.parametrize(
    ("version", "torch", "cuda", "abi"),
    [
        ("2.1.2+pt28cu128", "2.8", "12.8", None),
        ("2.1.2+pt210cu130", "2.10", "13.0", None),
        ("2.1.2+pt113cpu", "1.13", "cpu", None),
        ("0.7.8+5043d15pt2.8.0cu128", "2.8", "12.8", None),
        ("2.8.3+cu12torch2.8cxx11abiFALSE", "2.8", "12", False),
        ("2.8.3+cu.12.8.torch.2.11", "2.11", "12.8", None),
        ("1.0+g1a2b3c", None, None, None),
    ],
)
def test_local_versions_state_the_target(version, torch, cuda, abi):
    assert parse_local_version(version) == BinaryTarget(torch=torch, cuda=cuda, cxx11_abi=abi)
