"""Writes the `cuda_*` and `cccl_*` tables of `provision/explain/data/names` from the headers of CUDA releases.

Usage: `python tests/explain/write_cuda_names.py 12.0=INCLUDE_DIRECTORY 12.1=INCLUDE_DIRECTORY ...`, oldest first.
"""

import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "provision/explain/data/names"
COMMENT = re.compile(r'/\*.*?\*/|//[^\n]*|"[^"\n]*"', re.DOTALL)
DIRECTIVE = re.compile(r"^\s*#(?:.*\\\n)*.*", re.MULTILINE)
API_NAME = re.compile(r"\b(?:cuda[A-Z]|cu[A-Z]|CU_|CUDA_|CU[a-z]|__nv_fp|__nv_cvt)\w+")
API_HEADERS = ("cuda.h", "cuda_runtime*.h", "cuda_fp?.h", "driver_types.h", "library_types.h", "texture_types.h")
CCCL_HEADERS = (
    "thrust/*.h",
    "thrust/iterator/*.h",
    "thrust/detail/vector_base.h",
    "cub/*.cuh",
    "cub/*/*.cuh",
    "cuda/__*/*.h",
)
DECLARATION = re.compile(
    r"\b(?:struct|class|enum)\s+(?:(?:class|_?[A-Z]{3}[A-Z_]+)\s+)*(\w+)\s*[{:;]"
    r"|\busing\s+(?:[\w:]*::)?(\w+)\s*[=;]"
    r"|[\w>&*]\s+(\w+)\s*\("
    r"|\b(?:constexpr|\w+_CONSTANT)\s+[\w:]+\s+(\w+)\s*[={;]"
)
KEYWORDS = {"noexcept", "decltype", "requires", "operator", "sizeof", "static_assert", "alignas", "void", "return"}
CUDA_NAMESPACE = re.compile(r"_BEGIN_NAMESPACE_CUDA\b(.*?)_END_NAMESPACE_CUDA\b", re.DOTALL)


def read_code(path: Path) -> str:
    return COMMENT.sub("", path.read_text("utf-8", "replace"))


def list_declarations(code: str) -> Iterator[str]:
    """The public names that `code` declares outside all braces, classes and nested namespaces alike."""
    code, count = DIRECTIVE.sub("", code), 1
    while count:
        code, count = re.subn(r"\{[^{}]*\}", "\0", code)
    code = re.sub(r"template\s*<[^<>]*>", "", code).replace("\0", "{}")
    for match in DECLARATION.finditer(code):
        name = match[match.lastindex]
        if name[0] != "_" and name not in KEYWORDS and not re.match("CUB_|THRUST_|CCCL_", name):
            yield name


def find_cccl_root(include_directory: Path) -> Path:
    return include_directory / "cccl" if (include_directory / "cccl").is_dir() else include_directory


def read_api_names(include_directory: Path) -> set[str]:
    paths = (path for pattern in API_HEADERS for path in include_directory.glob(pattern))
    names = (name for path in paths for name in API_NAME.findall(read_code(path)))
    return {name for name in names if not re.search(r"_(?:ptsz|ptds|st|enum|H_*)$", name)}


def read_cccl_tokens(root: Path) -> set[str]:
    """Every identifier of each library, as `thrust.sort`. A release that lacks a token cannot declare that name."""
    paths = ((scope, path) for scope in ("thrust", "cub", "cuda") for path in (root / scope).rglob("*"))
    return {
        f"{scope}.{token}" for scope, path in paths if path.is_file() for token in re.findall(r"\w+", read_code(path))
    }


def read_cccl_declarations(root: Path) -> dict[str, str]:
    """Maps each name to a public header that declares it. Declarations that macros generate are not found."""
    headers = {}
    for pattern in CCCL_HEADERS:
        for path in sorted(root.glob(pattern)):
            header, code = path.relative_to(root).as_posix(), read_code(path)
            scope = header.partition("/")[0]
            if scope == "cuda":
                header, code = f"cuda/{path.parent.name[2:]}", "".join(CUDA_NAMESPACE.findall(code))
            header = header.replace("detail/vector_base", "device_vector")
            if (root / header).is_file() and not re.match("cub/(?:agent|detail)/", header):
                for name in list_declarations(code):
                    if f"{scope}.{name}" not in headers or path.stem in name:
                        headers[f"{scope}.{name}"] = header
    return headers


def write_table(table_name: str, preamble: str, rows: dict[str, dict[str, str]]) -> None:
    names_by_fields = defaultdict(list)
    for name, fields in sorted(rows.items()):
        names_by_fields["".join(f'{key} = "{value}", ' for key, value in fields.items())].append(name)
    lines = [f"# Written by tests/explain/write_cuda_names.py.\n{preamble}", "entries = ["]
    for fields, names in sorted(names_by_fields.items()):
        lines.append(f'  {{ {fields}names = """\n{textwrap.fill(" ".join(names), 114)}""" }},')
    (OUTPUT_DIRECTORY / f"{table_name}.toml").write_text("\n".join([*lines, "]\n"]), "utf-8")


def write_api_tables(directories: dict[str, Path], preamble: str) -> None:
    names = {release: read_api_names(path) for release, path in directories.items()}
    added, removed = {}, {}
    for previous, release in pairwise(names):
        added |= {name: {"release": release} for name in names[release] - names[previous]}
        removed |= {name: {"release": release, "last_release": previous} for name in names[previous] - names[release]}
    write_table("cuda_added", preamble, {name: fields for name, fields in added.items() if name not in removed})
    write_table("cuda_removed", preamble, removed)


def write_cccl_tables(directories: dict[str, Path], preamble: str) -> None:
    tokens = {release: read_cccl_tokens(find_cccl_root(path)) for release, path in directories.items()}
    headers = {release: read_cccl_declarations(find_cccl_root(path)) for release, path in directories.items()}
    oldest, *_, newest = directories
    added, removed, stable = {}, {}, {}
    for name in set().union(*headers.values()):
        releases = [release for release in directories if name in headers[release]]
        if name not in tokens[newest]:
            removed[name] = {"last_release": [release for release in directories if name in tokens[release]][-1]}
        elif releases[-1] != newest:
            removed[name] = {}  # moved, removed, or declared through a macro
        elif name in tokens[oldest]:
            stable[name] = {"header": headers[newest][name]}
        else:
            added[name] = {"release": releases[0], "header": headers[newest][name]}
    for table_name, rows in (("cccl_added", added), ("cccl_removed", removed), ("cccl_stable", stable)):
        write_table(table_name, f'{preamble}\nkey = ["scope", "name"]', rows)


def main() -> None:
    directories = {release: Path(path) for release, _, path in (argument.partition("=") for argument in sys.argv[1:])}
    preamble = f"# Compared: CUDA {', '.join(directories)}.\n"
    write_api_tables(directories, preamble)
    write_cccl_tables(directories, preamble)


if __name__ == "__main__":
    main()
