"""Properties derived from a stack: target architectures, flags, version bounds and the torch index."""

from msgspec.structs import replace

from provision.compat import rules
from provision.compat.stack import Stack
from provision.utils.architectures import can_run_on, parse_capability, sort_architectures
from provision.utils.versions import get_major_version, get_release_series, is_version_in_range

PYPI = "pypi"
PYTORCH_INDEXES = "https://download.pytorch.org/whl"
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def list_compilable_architectures(stack: Stack) -> tuple[str, ...]:
    """The architectures that the stack's toolkit, its clang and torch's extension builder all accept."""
    clang = get_major_version(stack.cuda_compiler.version) if stack.cuda_compiler else None
    names = [
        name
        for name, architecture in rules.load_gpus().architectures.items()
        if (not stack.cuda or is_version_in_range(stack.cuda, architecture.cuda))
        and (not clang or clang >= architecture.clang)
    ]
    if stack.torch:
        newer = next(case.value for case in rules.load_torch_builds().arch_list if case.when.matches_stack(stack))
        names = [name for name in names if (3, 5) <= parse_capability(name) <= (8, 6) or name in newer]
    return tuple(names)


def select_machine_code(gpu: str, stack: Stack) -> str | None:
    """The newest machine code that runs on `gpu`, which may be that of an older GPU of the same major version."""
    accepted = list_compilable_architectures(stack)
    if gpu in accepted or not gpu[-1].isdigit():
        return gpu if gpu in accepted else None
    return max(
        (name for name in _filter_generic_architectures(accepted) if can_run_on(name, gpu)),
        key=parse_capability,
        default=None,
    )


def get_target_architectures(stack: Stack) -> tuple[str, ...]:
    """What to compile for: the stack's GPUs, or with none given, all that it supports."""
    if stack.gpus:
        return sort_architectures(filter(None, (select_machine_code(gpu, stack) for gpu in stack.gpus)))
    accepted = list_compilable_architectures(stack)
    if kernels := get_torch_architectures(stack):
        return tuple(name for name in kernels if name in accepted)
    return _filter_generic_architectures(accepted)


def get_torch_architectures(stack: Stack) -> tuple[str, ...]:
    """The architectures that torch's wheel holds code for; none when the wheel is not known."""
    if not (stack.torch and stack.torch_cuda):
        return ()
    return next(case.value for case in rules.load_torch_builds().kernels if case.when.matches_stack(stack))


def get_cxx_standard(stack: Stack) -> int:
    """The oldest C++ standard that torch's headers accept."""
    return next(case.value for case in rules.load_torch_builds().cxx_standard if case.when.matches_stack(stack))


def get_cxx11_abi(stack: Stack) -> int:
    """torch's `_GLIBCXX_USE_CXX11_ABI`."""
    return next(case.value for case in rules.load_torch_builds().cxx11_abi if case.when.matches_stack(stack))


def get_torch_index_name(stack: Stack) -> str:
    """`pypi`, or a name like `pytorch-cu118`."""
    known = rules.find_torch_series(stack.torch or "0")
    if stack.torch_on_pypi or (known and known.pypi.get(stack.platform or "") == stack.torch_variant):
        return PYPI
    return f"pytorch-{stack.torch_variant}"


def get_torch_index_url(stack: Stack) -> str | None:
    """`pypi`, or the URL of the PyTorch index."""
    if not (stack.torch and stack.torch_variant):
        return None
    return PYPI if get_torch_index_name(stack) == PYPI else f"{PYTORCH_INDEXES}/{stack.torch_variant}"


def get_torch_family_versions(stack: Stack) -> dict[str, str]:
    """The versions of torchvision and torchaudio that belong to the stack's torch, where they are known."""
    known = rules.find_torch_series(stack.torch or "0")
    return known.releases.get(stack.torch or "", {}) if known else {}


def get_package_bounds(stack: Stack) -> tuple[str, ...]:
    return tuple(
        f"{bound.package}<{bound.below}"
        for bound in rules.load_known_failures().bound
        if bound.when.matches_stack(stack)
    )


def get_workarounds(stack: Stack) -> tuple[rules.Workaround, ...]:
    return tuple(
        workaround for workaround in rules.load_known_failures().workaround if workaround.when.matches_stack(stack)
    )


def get_cuda_flags(stack: Stack) -> tuple[str, ...]:
    return tuple(flag for workaround in get_workarounds(stack) for flag in workaround.flags)


def normalize_cuda_release(stack: Stack) -> Stack:
    """Turn nvcc's own `12.1.105` into the release `12.1.1`, which is how rules name it."""
    if not stack.cuda or not (toolkit := rules.find_toolkit(stack.cuda)) or stack.cuda in toolkit.updates:
        return stack
    releases = [release for release, nvcc in toolkit.updates.items() if nvcc == stack.cuda]
    return replace(stack, cuda=releases[-1] if releases else get_release_series(stack.cuda))


def _filter_generic_architectures(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name[-1].isdigit() and not rules.load_gpus().architectures[name].embedded)
