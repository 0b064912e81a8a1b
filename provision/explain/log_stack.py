"""Extracts the stack from a log, for the compatibility check."""

from collections.abc import Mapping

from provision.compat.stack import Compiler, Stack, format_torch_variant
from provision.utils.architectures import parse_architecture


def infer_stack(facts: Mapping[str, str]) -> Stack:
    msvc = facts.get("msvc") or (f"19.{facts['msvc_minor']}" if "msvc_minor" in facts else None)
    family, release = ("msvc", msvc) if msvc else ("gcc", facts.get("gcc"))
    variant = facts.get("torch_variant") or facts.get("torch_cuda")
    gpu = parse_architecture(facts.get("sm") or facts.get("arch") or "")
    return Stack(
        platform="win-64" if msvc else None,
        cuda=f"{facts['cuda_major']}.{facts['cuda_minor']}" if "cuda_major" in facts else facts.get("cuda"),
        compiler=Compiler(family=family, version=release) if release else None,
        cuda_compiler=Compiler(family="clang", version=facts["cuda_clang"]) if "cuda_clang" in facts else None,
        torch=facts.get("torch"),
        torch_variant=format_torch_variant(variant) if variant else None,
        gpus=(gpu,) if gpu else (),
        driver=facts.get("driver"),
    )


def format_driver_api_version(api_version: int) -> str:
    """The driver API's `12080` is CUDA 12.8."""
    return f"{api_version // 1000}.{api_version % 1000 // 10}"
