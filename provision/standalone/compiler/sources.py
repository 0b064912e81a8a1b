"""Finds the files that a compile command may read, without running the preprocessor."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .components import FUNCTIONS
from .options import FORCED_INCLUDE_OPTIONS, parse_option

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b[ \t]*(?:([<"])([^>"\n]+)[>"])?.*$', re.MULTILINE)
_COMMENT_OR_STRING = re.compile(r"""//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')""", re.DOTALL)
_SOURCE = re.compile(r"[^-].*\.(cc|cpp|cxx|c\+\+|cu)")
_UNSUPPORTED_OPTION = re.compile(
    r"@.*|--options-file.*|-optf|-I-|-imacros.*|-E|-M|-MM|-include-pch|-Winvalid-pch|-x.*header|-W?p,.*"
)


class Sources(NamedTuple):
    source: str  # as the command names it
    files: dict[str, bytes]  # the source, and what it includes outside torch, the toolkit and Python
    code: str  # their text, without comments
    torch_root: Path | None
    torch_headers: list[str]  # those that `files` include


def scan_command(argv: Sequence[str], working_directory: Path = Path()) -> Sources | None:
    """Follow every `#include`, whatever its condition. None if the command or an include is not understood."""
    sources = [argument for argument in argv[1:] if _SOURCE.fullmatch(argument)]
    if len(sources) != 1 or not {"-c", "-dc"} & set(argv) or any(map(_UNSUPPORTED_OPTION.fullmatch, argv)):
        return None
    search_path = [
        working_directory / path for path in (*parse_option(argv, "-I", "-iquote"), *parse_option(argv, "-isystem"))
    ]
    root = next((path for path in search_path if (path / FUNCTIONS).is_file()), None)
    real_root = Path(os.path.realpath(root or os.devnull))
    # The toolkit's and Python's headers name nothing of torch.
    external = [path for path in search_path if (path / "cuda_runtime.h").exists() or (path / "Python.h").exists()]
    forced = parse_option(argv, *FORCED_INCLUDE_OPTIONS)
    pending = [(working_directory, '"', name) for name in (sources[0], *forced)]
    files, texts, torch_headers = {}, [], set()
    while pending:
        directory, delimiter, name = pending.pop()
        if not name:  # a macro names the file
            return None
        directories = [directory, *search_path] if delimiter == '"' else search_path
        parent = next((parent for parent in directories if (parent / name).is_file()), None)
        if not parent or parent in external or parent.name == "cccl":
            continue
        path = Path(os.path.realpath(parent / name))
        if real_root in path.parents:
            torch_headers.add(path.relative_to(real_root).as_posix())
        elif str(path) not in files:
            files[str(path)] = path.read_bytes()
            texts.append(remove_comments(files[str(path)].decode("utf-8-sig", "replace")))
            pending += [((parent / name).parent, quote, header) for quote, header in INCLUDE.findall(texts[-1])]
    return Sources(sources[0], files, "\n".join(texts), root, sorted(torch_headers))


def remove_comments(text: str) -> str:
    joined = text.replace("\r\n", "\n").replace("\\\n", "")
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", joined)
