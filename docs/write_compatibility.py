"""Writes `compatibility.md` from the rule data. Run it after editing `provision/compat/data/`."""

import re
from pathlib import Path

import msgspec

from provision.compat import properties, rules
from provision.compat.check import check_compatibility
from provision.compat.stack import Compiler, Stack
from provision.utils.platforms import PLATFORMS

PAGE = Path(__file__).parent / "reference/compatibility.md"
TEMPLATE = """\
<!-- Written by `python docs/write_compatibility.py`. Edit the data in provision/compat/data/ instead. -->
# Compatibility

These are the rules that `plan`, `lock`, `create`, `doctor` and `explain` apply. [Choosing a stack](choosing.md) says
how they are used and how far they were checked. Ranges are inclusive. A release marked † is unverified, and is
chosen only by name.

## CUDA toolkits

The first driver runs the toolkit's machine code, which is all that `provision` builds. The second also compiles its
PTX at run time. The MSVC column gives the toolsets that pass both nvcc's gate and the standard library's. The first
channel is the default; the gcc in brackets is the newest that its packages allow, where that is less than nvcc does.

{toolkits}

Sources: {toolkit_sources}.

## GPU architectures

Machine code also runs on later GPUs of its own major version: 8.6 runs on 8.9. Code for an `a` target runs only on
that GPU.

{gpus}

Source: {gpu_source}.

## torch

The build that PyPI serves is in bold. The others come from the PyTorch index of that name.

{torch}

Sources: {torch_sources}.

### GPUs that a wheel holds code for

The first row that matches applies.

{kernels}

Source: {kernels_source}.

### C++ ABI

The value of `_GLIBCXX_USE_CXX11_ABI`. A wheel with 1 also needs glibc 2.28. The first row that matches applies.

{abi}

Source: {abi_source}.

### Bounds on other packages

{bounds}

## MSVC's standard library

Toolset 14.NN holds `cl` 19.NN. Each row applies until the next.

{stl}

Source: {stl_source}.

## clang as the CUDA compiler

A later toolkit than this is unverified.

{clang}

Source: {clang_source}.

## Combinations that pass the version checks and still fail

A suspected one is not refused. It is reported as unverified, and avoided where the recipe leaves a choice.

{failures}

## Flags and variables that are set for you

{workarounds}
"""


def format_table(header, rows):
    lines = (" | ".join(str(cell) for cell in row) for row in (header, *rows))
    first, *body = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *body])


def format_code(items):
    return ", ".join(f"`{item}`" for item in items)


def format_condition(when):
    parts = []
    for key, value in msgspec.to_builtins(when).items():
        name, values = key.replace("_", " "), [value] if isinstance(value, str) else value
        parts.append(name if value is True else f"{name} " + " or ".join(f"`{value}`" for value in values))
    return ", ".join(parts) or "otherwise"


def format_general_rules(message):
    """A message with no particular stack filled in."""
    message = re.sub(r"(?i)\b(CUDA|nvcc|torch|glibc|Python) {\w+}", r"this \1", message)
    return re.sub(r"{(\w+)}", r"this \1", message.replace("{cuda_compiler}", "this clang").partition("; this is")[0])


def make_toolkit_row(name, toolkit):
    stacks = (
        Stack(cuda=name, compiler=Compiler(family="msvc", version=version))
        for version in rules.load_parts()["msvc"].versions
    )
    newest_msvc = [stack.compiler.version for stack in stacks if not check_compatibility(stack).conflicts][-1]
    channels = [
        channel + (f" (gcc {gcc})" if gcc < toolkit.gcc[1] else "") for channel, gcc in toolkit.channels.items()
    ]
    return (
        name + ("" if toolkit.verified else " †"),
        *(f"{toolkit.driver_floor[system]} / {toolkit.driver[system]}" for system in ("linux", "windows")),
        "{} to {}".format(*toolkit.gcc),
        toolkit.clang,
        f"{toolkit.msvc[0]} to {newest_msvc}",
        toolkit.cxx_standard,
        toolkit.glibc,
        ", ".join(channels) or "none",
    )


def make_torch_row(name, known):
    builds = (
        " ".join(
            f"**{entry}**" if entry == known.pypi.get(platform) else entry for entry in known.variants.get(platform, ())
        )
        for platform in PLATFORMS
    )
    family = (
        ", ".join(dict.fromkeys(release[part] for release in known.releases.values()))
        for part in properties.TORCH_FAMILY[1:]
    )
    releases = ", ".join(known.releases) + ("" if known.verified else " †")
    return releases, " to ".join(known.python), *builds, properties.get_cxx_standard(Stack(torch=name)), *family


def format_sources(entries):
    return "; ".join(dict.fromkeys(part for entry in entries for part in entry.source.split("; ")))


def render_page():
    toolkits, torches, builds = rules.load_toolkits(), rules.load_torch_series(), rules.load_torch_builds()
    compilers, known = rules.load_compilers(), rules.load_known_failures()
    gpus = {}
    for name, entry in rules.load_gpus().architectures.items():
        gpus.setdefault((f"`{entry.cuda}`", entry.clang or "any"), []).append(name)
    return TEMPLATE.format(
        toolkits=format_table(
            ("CUDA", "Linux driver", "Windows driver", "gcc", "clang up to", "MSVC", "C++ up to", "glibc", "Channels"),
            map(make_toolkit_row, toolkits, toolkits.values()),
        ),
        toolkit_sources=format_sources(toolkits.values()),
        gpus=format_table(
            ("Architectures", "CUDA", "First clang"), ((", ".join(names), *key) for key, names in gpus.items())
        ),
        gpu_source=rules.load_gpus().source,
        torch=format_table(
            ("torch", "Python", *PLATFORMS, "C++", *properties.TORCH_FAMILY[1:]),
            map(make_torch_row, torches, torches.values()),
        ),
        torch_sources=format_sources(torches.values()),
        kernels=format_table(
            ("When", "Architectures"),
            ((format_condition(kernel.when), " ".join(kernel.value)) for kernel in builds.kernels),
        ),
        kernels_source=builds.kernels_source,
        abi=format_table(
            ("When", "Value"), ((format_condition(entry.when), entry.value) for entry in builds.cxx11_abi)
        ),
        abi_source=builds.cxx11_abi_source,
        bounds=format_table(
            ("When", "Bound", "Why", "Source"),
            (
                (
                    format_condition(entry.when),
                    f"`{entry.package}<{entry.below}`",
                    format_general_rules(entry.message),
                    entry.source,
                )
                for entry in known.bound
            ),
        ),
        stl=format_table(
            ("From `cl`", "Visual Studio", "Oldest CUDA", "Oldest clang"),
            ((entry.since, entry.visual_studio, entry.cuda or "any", entry.clang) for entry in compilers.stl),
        ),
        stl_source=compilers.stl_source,
        clang=format_table(("clang", *compilers.clang_cuda), [("CUDA", *compilers.clang_cuda.values())]),
        clang_source=compilers.clang_cuda_source,
        failures=format_table(
            ("When", "What goes wrong", "What to do", "Source"),
            (
                (
                    format_condition(entry.when),
                    "Suspected: " * entry.suspected + format_general_rules(entry.message),
                    format_general_rules(entry.advice),
                    entry.source,
                )
                for entry in known.failure
            ),
        ),
        workarounds=format_table(
            ("When", "Set", "Why", "Source"),
            (
                (
                    format_condition(entry.when),
                    format_code([*entry.flags, *map("=".join, entry.variables.items())]),
                    entry.reason,
                    entry.source,
                )
                for entry in known.workaround
            ),
        ),
    )


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
