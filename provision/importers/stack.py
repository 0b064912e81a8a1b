"""Derives `[stack]` from the version pins of an imported file."""

import re
from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet

from provision.compat import rules
from provision.compat.stack import Stack, format_torch_variant
from provision.importers.draft import RecipeDraft
from provision.recipe import values
from provision.utils.versions import get_major_version, get_release_series, is_range, matches_constraint

_TOOLKIT_LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")


@dataclass(frozen=True)
class Pin:
    """A version constraint in recipe syntax. Of two pins on one part, the lower `rank` takes precedence."""

    constraint: str
    entry: str
    rank: int = 0


@dataclass
class Pins:
    """`torch_cuda` is the CUDA that torch is to be built with, and `toolkit` that of nvcc."""

    python: list[Pin] = field(default_factory=list)
    torch: list[Pin] = field(default_factory=list)
    torch_of_pages: list[Pin] = field(default_factory=list)  # what pages of prebuilt extensions were built for
    torch_cuda: list[Pin] = field(default_factory=list)
    toolkit: list[Pin] = field(default_factory=list)
    compiler: list[Pin] = field(default_factory=list)
    family: dict[str, Pin] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)
    full_toolkit: bool = False
    needs_torch: str | None = None  # an entry that requires it


def convert_specifier(specifier: str, parts: int = 3) -> str | None:
    """A PEP 440 specifier in a recipe's spelling, with an exact version cut to `parts`. None if it has none."""
    if not specifier:
        return "*"
    if exact := re.search(r"===?([0-9]+(?:\.[0-9]+)*)(\.\*)?", specifier):
        numbers = exact[1].split(".") + ([] if exact[2] else ["0", "0"])
        return ".".join(numbers[:parts])
    try:
        return values.parse_version_constraint(re.sub(r"(?<=[0-9])\.?(a|b|rc|dev|post|\+)[\w.]*", "", specifier))
    except values.InvalidValueError:
        return None


def extract_cuda_version(text: str) -> str | None:
    """The CUDA of `+cu118`, `/whl/cu118`, `pt113cu117` or `py3.9_cuda11.8_cudnn8`."""
    match = re.search(r"cu(?:da)?(1[0-9]|9)\.?([0-9])(?![0-9])", text)
    return f"{match[1]}.{match[2]}" if match else None


def resolve_pins(pins: Pins, draft: RecipeDraft) -> None:
    torch = _merge_pins(pins.torch, "torch", draft) or "*"
    if is_range(torch):
        torch = _infer_torch_version(pins, torch, draft) or torch
    if is_range(torch) and (pages := [pin for pin in pins.torch_of_pages if matches_constraint(pin.constraint, torch)]):
        torch = _merge_pins(pages, "torch", draft) or torch
    has_torch = bool(pins.torch or pins.family or pins.needs_torch)
    if has_torch and not pins.torch:
        needing = pins.needs_torch or next(iter(pins.family.values())).entry
        draft.add_note("changed", needing, "it needs torch, so `[stack]` has `torch`")
    builds = _filter_existing_builds(pins.torch_cuda, torch, draft)
    variant = _merge_pins(builds, "cuda", draft)
    toolkits = [pin for pin in pins.toolkit if _matches_variant(pin, variant, draft)]
    cuda = _merge_pins(toolkits, "cuda", draft)
    cuda = variant if cuda in (None, "*") or (variant and matches_constraint(variant, cuda or "*")) else cuda
    if (
        variant
        and not is_range(variant)
        and (cuda != variant or any(pin.rank == 0 and "+cu" in pin.entry for pin in builds))
    ):
        torch += f"+{format_torch_variant(variant)}"
    gcc = _merge_pins(pins.compiler, "compiler", draft)
    libraries = [*pins.libraries, *(_TOOLKIT_LIBRARIES if pins.full_toolkit and not has_torch else ())]
    stack = {
        "python": _merge_pins(pins.python, "python", draft),
        "cuda": cuda,
        "compiler": gcc if gcc in (None, "*") else f"gcc {gcc}",
        "cuda-libraries": sorted(set(libraries)),
    }
    draft.stack |= {key: value for key, value in stack.items() if value and value != "*"}
    if has_torch:
        draft.stack["torch"] = torch


def _merge_pins(pins: list[Pin], key: str, draft: RecipeDraft) -> str | None:
    """The exact pin of lowest rank, else the intersection of all ranges. A conflicting pin is reported."""
    if not pins:
        return None
    exact = sorted(
        (pin for pin in pins if not is_range(pin.constraint)), key=lambda pin: (pin.rank, -len(pin.constraint))
    )
    ranges = ",".join(pin.constraint for pin in pins if pin.constraint != "*")
    selected_constraint = exact[0].constraint if exact else str(SpecifierSet(ranges)) or "*"
    if selected_constraint != "*":
        draft.comments[key] = f"from `{(exact or pins)[0].entry}`"
    for pin in pins:
        if (
            not exact
            or matches_constraint(selected_constraint, pin.constraint)
            or matches_constraint(f"{selected_constraint}.999", pin.constraint)
        ):
            draft.add_note("moved", pin.entry, f"to `{key}` under `[stack]`")
        else:
            draft.add_note("dropped", pin.entry, f"it disagrees with `{exact[0].entry}`")
    return selected_constraint


def _infer_torch_version(pins: Pins, allowed: str, draft: RecipeDraft) -> str | None:
    """A pinned torchvision or torchaudio goes with one torch."""
    for name, pin in pins.family.items():
        for known in () if is_range(pin.constraint) else reversed(rules.load_torch_series().values()):
            for release, family in reversed(known.releases.items()):
                if matches_constraint(family[name], pin.constraint) and matches_constraint(release, allowed):
                    draft.add_note("changed", pin.entry, f"it goes with torch {release}, so `[stack]` has that")
                    return release
    return None


def _filter_existing_builds(pins: list[Pin], torch: str, draft: RecipeDraft) -> list[Pin]:
    """pip skips an extra index that lacks the pinned torch, so it is skipped here too."""
    known = None if is_range(torch) else rules.load_torch_series().get(get_release_series(torch))
    built = {Stack(torch_variant=name).torch_cuda for name in known.variants["linux-64"]} if known else set()
    missing = [pin for pin in pins if known and pin.rank > 1 and pin.constraint not in built]
    for pin in missing:
        draft.add_note("dropped", pin.entry, f"torch {torch} was not built for CUDA {pin.constraint}")
    return [pin for pin in pins if pin not in missing]


def _matches_variant(toolkit: Pin, variant: str | None, draft: RecipeDraft) -> bool:
    if (
        not variant
        or is_range(variant)
        or is_range(toolkit.constraint)
        or get_major_version(toolkit.constraint) == get_major_version(variant)
    ):
        return True
    draft.add_note(
        "dropped", toolkit.entry, f"torch is built with CUDA {variant}, and needs an nvcc of that major version"
    )
    return False
