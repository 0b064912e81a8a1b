"""Generates filtered copies of the installed torch's headers, which go first on the include path."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from . import components, thrust
from .components import ALL, API, FACTORIES, FUNCTIONS, METHOD_OPERATORS, NATIVE_FUNCTIONS, TENSOR_BODY
from .sources import INCLUDE, Sources, remove_comments
from .storage import compute_digest, ensure_entry

MAX_BYTES = 200_000_000
DROPPED_CONDITIONS = "dropped-conditions.json"  # the words in the `#if` lines of dropped headers
_THRUST_REPLACEMENT = "pruned_thrust_complex.h"
_OPERATOR_HEADER = re.compile(r"ATen/ops/(\w+?)(_native|_ops)?\.h")
_OPERATOR_SUFFIX = re.compile(r"(_symint)?(_outf?)?$")
_METHOD_DEFINITION = re.compile(r"(?m)^// aten::.*\ninline .*? Tensor::(\w+)\(.*\{\n    return at::_ops::.*\n\}$")
_METHOD_DECLARATION = re.compile(r"(?m)^  \S[^(\n]* (\w+)\(.*\) const;$")


class Request(NamedTuple):
    components: list[str]
    operators: list[str]
    uses_native: bool
    torch_headers: list[str]
    standard_headers: list[str]
    thrust_replacement: str = ""


def list_overlays(
    directory: Path, sources: Sources, argv: Sequence[str], shared_request: Request | None = None
) -> Iterator[Path]:
    """Yield the overlays to try, smallest first. Each also keeps what `shared_request` names."""
    root = sources.torch_root
    if not root or not sources.torch_headers:
        return
    request, names = make_request(sources, root, argv)
    request = merge_requests([request, shared_request or request])
    request = request._replace(thrust_replacement=thrust.find_replacement(directory, sources, argv))
    for added in ((), components.INNER_COMPONENTS, components.TRIGGERS):
        if added:
            request = request._replace(components=sorted({*request.components, *added}), thrust_replacement="")
        overlay = _ensure_overlay(directory / "headers", root, request)
        if names.isdisjoint(json.loads((overlay / "dropped-macros.json").read_text())):
            yield overlay
            if added:
                return


def make_request(sources: Sources, root: Path, argv: Sequence[str]) -> tuple[Request, set[str]]:
    """Return what the command needs of the torch in `root`, and its identifiers."""
    definitions = (value for option, value in zip(["", *argv], argv) if option == "-D" or "-D" in value)
    text = "\n".join([sources.code, *(definition.partition("=")[2] for definition in definitions)])
    names = set(re.findall(r"[A-Za-z_]\w*", text))
    operators = _list_operators(root)
    if "##" in text:  # a pasted name that this misses is a compile error, and therefore a plain compile
        names |= {name for name in operators if _is_concatenation(name, names)}
    request = Request(
        [name for name, pattern in components.TRIGGERS.items() if re.search(pattern, text)],
        sorted(_list_stems(names) & operators),
        "native" in names,
        sources.torch_headers,
        [name for name, words in components.STANDARD_HEADERS.items() if re.search(rf"\b({words})\b", text)],
    )
    return request, names


def merge_requests(requests: Sequence[Request]) -> Request:
    return Request(
        sorted({name for request in requests for name in request.components}),
        sorted({name for request in requests for name in request.operators}),
        any(request.uses_native for request in requests),
        sorted({name for request in requests for name in request.torch_headers}),
        sorted({name for request in requests for name in request.standard_headers}),
    )


def _list_operators(root: Path) -> set[str]:
    return set(re.findall(r"<ATen/ops/(\w+)\.h>", (root / FUNCTIONS).read_text("utf-8")))


def _list_stems(names: Iterable[str]) -> set[str]:
    """`ATen/ops/add.h` declares `add`, `add_`, `add_out` and `add_symint_outf`, and `and.h` declares `__and__`."""
    stems = set()
    for name in set(names):
        stem = _OPERATOR_SUFFIX.sub("", name, count=1)
        stems |= {name, stem, stem.rstrip("_"), stem.strip("_"), re.sub(r"^__i", "", stem).strip("_")}
    return stems


def _is_concatenation(name: str, parts: set[str]) -> bool:
    return any(name[:index] in parts and name[index:] in parts for index in range(1, len(name)))


def _ensure_overlay(directory: Path, root: Path, request: Request) -> Path:
    status = (root / FUNCTIONS).stat()
    generator = [Path(path).read_text("utf-8") for path in (__file__, components.__file__)]
    overlay = directory / compute_digest([str(root), status.st_size, status.st_ctime_ns, generator, request])
    ensure_entry(overlay, lambda: _generate_overlay(root, request), MAX_BYTES)
    return overlay


def _generate_overlay(root: Path, request: Request) -> dict[str, str]:
    """Return the overlay's files by name. Each line keeps its number."""
    files = _remove_components(root, set(request.components))
    kept_headers = {
        name: remove_comments(text) for name, text in _read_headers(root, request.torch_headers, files).items()
    }
    _remove_operators(root, request, kept_headers, files)
    if request.thrust_replacement and not any(map(thrust.OTHER_INCLUDE.search, kept_headers.values())):
        for name in (name for name, text in kept_headers.items() if thrust.INCLUDE_LINE in text):
            text = files.get(name) or (root / name).read_text("utf-8")
            files[name] = text.replace(thrust.INCLUDE_LINE, f"#include <{_THRUST_REPLACEMENT}>")
    standard = "".join(f"#include <{name}>\n" for name in request.standard_headers) + components.FORWARD_DECLARATIONS
    for name in list(files):
        is_entry_point = name in components.ENTRY_POINTS
        files[name] = f"#line 1 {json.dumps(str(root / name))}\n{files[name]}\n{standard * is_entry_point}"
        if name.startswith(API):  # it has two names, and must stay one file for `#pragma once`
            files[name[len(API) + 1 :]] = f"#include <{name}>\n"
    dropped = [
        text for name, text in _read_headers(root, request.torch_headers, {}).items() if name not in kept_headers
    ]
    conditions = " ".join(re.findall(r"#[ \t]*(?:el)?if.*", "".join(dropped)))
    return {
        **files,
        _THRUST_REPLACEMENT: request.thrust_replacement,
        "dropped-macros.json": json.dumps(sorted(_list_macros(dropped) - _list_macros(kept_headers.values()))),
        DROPPED_CONDITIONS: json.dumps(sorted(set(re.findall(r"\w+", conditions)))),
    }


def _remove_components(root: Path, used: set[str]) -> dict[str, str]:
    files = {}
    for name, optional in components.OPTIONAL_INCLUDES.items():
        if (root / name).exists():
            unused = {header for header, users in optional.items() if used.isdisjoint(users)}
            files[name] = _remove_includes((root / name).read_text("utf-8"), unused.__contains__)
    for name, (pattern, users, replacement) in components.OPTIONAL_DECLARATIONS.items():
        if name in files and used.isdisjoint(users):
            files[name] = _replace_matches(re.compile(f"(?ms){pattern}"), files[name], replacement)
    # Some components rely on an earlier one to include this. It replaces an empty line.
    files[ALL] = files[ALL].replace("#pragma once\n\n", "#pragma once\n#include <torch/types.h>\n", 1)
    return files


def _remove_operators(root: Path, request: Request, kept_headers: dict[str, str], files: dict[str, str]) -> None:
    # Torch's other headers name the operators that they call, and list their headers for per-operator builds.
    used_text = "".join(
        _remove_operator_includes(text) if name in (FUNCTIONS, NATIVE_FUNCTIONS) else text
        for name, text in kept_headers.items()
        if name not in (FACTORIES, METHOD_OPERATORS)
    )
    names = re.findall(r"(?:\b(?:at|torch|native)::|ATen/ops/)(\w+?)(?:_native\.h|\b)", used_text)
    operators = _list_stems(names) | set(request.operators)
    native_names = map("".join, re.findall(r"\bnative::(\w+)|ATen/ops/(\w+)_native\.h", used_text))
    native = operators if request.uses_native else _list_stems(native_names)

    def filter_factory(match: re.Match[str]) -> str:
        if operators & _list_stems([match[1]]):
            return match[0]
        # Without a declaration, `torch::NAME` would silently find `at::NAME`.
        return f"void {match[1]}(struct PrunedFactory*);" + "\n" * match[0].count("\n")

    factory = r"(?ms)^inline at::Tensor (\w+)\([^\n]*\{\n  at::AutoDispatchBelow.*?^\}$"
    files[FACTORIES] = re.sub(factory, filter_factory, files[FACTORIES])
    operators |= _list_stems(re.findall(r"\bat::(\w+)\(", _remove_operator_includes(files[FACTORIES])))
    for name, selected in ((FUNCTIONS, operators), (NATIVE_FUNCTIONS, native)):
        files[name] = _remove_operator_includes((root / name).read_text("utf-8"), selected)
    if "methods" not in request.components and TENSOR_BODY in kept_headers:
        callers = [files[FACTORIES], *(text for name, text in kept_headers.items() if name != TENSOR_BODY)]
        files.update(_remove_methods(root, set(request.operators), callers))


def _remove_methods(root: Path, named_operators: set[str], callers: Sequence[str]) -> dict[str, str]:
    """Remove the generated methods of `Tensor` that neither the source nor the headers `callers` name."""
    body = (root / TENSOR_BODY).read_text("utf-8")
    handwritten = _METHOD_DECLARATION.sub("", _METHOD_DEFINITION.sub("", body))
    used = named_operators | _list_stems(re.findall(r"(?:\.|->|Tensor::)(\w+)", "".join(callers)))
    used |= _list_stems(re.findall(r"(\w+)\(", remove_comments(handwritten)))
    operators = _list_operators(root)
    stems = {name: _list_stems([name]) & operators for name in _METHOD_DEFINITION.findall(body)}
    unused = {name for name in stems if stems[name] and used.isdisjoint(stems[name])}
    for pattern in (_METHOD_DEFINITION, _METHOD_DECLARATION):
        body = pattern.sub(lambda match: "\n" * match[0].count("\n") if match[1] in unused else match[0], body)
    kept = _list_stems(name.replace("__dispatch_", "") for name in stems.keys() - unused)
    return {
        TENSOR_BODY: body,
        METHOD_OPERATORS: _remove_operator_includes((root / METHOD_OPERATORS).read_text("utf-8"), kept),
    }


def _read_headers(root: Path, names: Iterable[str], replaced: dict[str, str]) -> dict[str, str]:
    """The text of `names` and of the torch headers that they may include, except the operators' own."""
    texts, pending, seen = {}, list(names), set()
    while pending:
        name = pending.pop()
        for candidate in () if name in seen or _get_operator(name) else (name, f"{API}/{name}"):
            if candidate not in texts and os.path.isfile(f"{root}/{candidate}"):
                texts[candidate] = replaced.get(candidate) or _read_header(root, candidate)
                for delimiter, included in INCLUDE.findall(texts[candidate]):
                    pending.append(included)
                    if delimiter == '"':
                        pending.append(os.path.normpath(os.path.join(os.path.dirname(candidate), included)))
        seen.add(name)
    return texts


@lru_cache(maxsize=None)
def _read_header(root: Path, name: str) -> str:
    return (root / name).read_text("utf-8", "replace")


def _remove_includes(text: str, is_unused: Callable[[str], bool]) -> str:
    def filter_line(match: re.Match[str]) -> str:
        return components.REPLACEMENTS.get(match[2], "") if match[2] and is_unused(match[2]) else match[0]

    return INCLUDE.sub(filter_line, text)


def _remove_operator_includes(text: str, kept_operators: Iterable[str] = ()) -> str:
    kept = {None, *kept_operators}
    return _remove_includes(text, lambda header: _get_operator(header) not in kept)


def _get_operator(header: str) -> str | None:
    match = _OPERATOR_HEADER.fullmatch(header)
    return match[1] if match else None


def _replace_matches(pattern: re.Pattern[str], text: str, replacement: str) -> str:
    return pattern.sub(lambda match: replacement + "\n" * match[0].count("\n"), text)


def _list_macros(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)", text)}
