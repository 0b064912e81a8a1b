"""Splits a file after the headers that it starts with, so that gcc can precompile those.

It works on preprocessed text. A file is split where the tokens that it shares with the others end, so the
compiler sees exactly the tokens that it would have seen, in their order.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

PCH_COST_FACTOR = 5  # writing gcc's precompiled header takes as long as parsing its text this many times
MIN_SAVED_BYTES = 4_000_000  # bytes of text not parsed: a few seconds
_MARKER = re.compile(rb'^# \d+ "(.*)"(.*)\n', re.MULTILINE)


class SplitPoint(NamedTuple):
    digest: bytes  # of the tokens before it
    size: int


def can_split(argv: Sequence[str], source: str) -> bool:
    """Whether it is gcc compiling C++, with the same result from preprocessed text."""
    is_gcc = re.search(r"(^|[/-])(gcc|g\+\+)$", argv[0]) and not source.endswith((".c", ".cu"))
    return bool(is_gcc) and not any(re.fullmatch(r"-x.*|-include|-g(gdb)?3", argument) for argument in argv)


def find_best_split(files: Sequence[Path], environment: str) -> dict[Path, int]:
    """For the files that share the most profitable start, the offset at which it ends. Empty if none pays."""
    cuts = {path: dict(find_split_points(path.read_bytes(), [environment])) for path in files}
    users = Counter(cut for file_cuts in cuts.values() for cut in file_cuts)
    gain, best = max(
        (((count - PCH_COST_FACTOR) * cut.size, cut) for cut, count in users.items()), default=(0, SplitPoint(b"", 0))
    )
    return {path: cut[best] for path, cut in cuts.items() if best in cut} if gain >= MIN_SAVED_BYTES else {}


def replace_prefix_with_pch(text: bytes, offset: int, precompiled: Path) -> bytes:
    """Return `text` with its prefix replaced by the precompiled header.

    Line markers remain, since they track includes.
    """
    first, *markers = (match[0] for match in _MARKER.finditer(text, 0, offset))
    return b"".join([first, b'#pragma GCC pch_preprocess "%b"\n' % os.fsencode(precompiled), *markers, text[offset:]])


def find_split_points(text: bytes, header_directories: Sequence[str]) -> Iterator[tuple[SplitPoint, int]]:
    """The offsets where an include returns to the project's files, up to the first project token."""
    prefixes = tuple(map(os.fsencode, header_directories))
    tokens, size, position, is_project_file = hashlib.sha256(), 0, 0, True
    for marker in _MARKER.finditer(text):
        chunk = text[position : marker.start()].strip()
        if chunk:
            if is_project_file:
                return
            tokens.update(chunk + b"\n")
            size += len(chunk)
        position, is_project_file = marker.end(), not marker[1].startswith(prefixes)
        if is_project_file and size:
            yield SplitPoint(tokens.digest(), size), marker.start()


def find_project_code(text: bytes, header_directories: Sequence[str]) -> int:
    """The offset of the first line marker that names no header of `header_directories`, or 0."""
    prefixes = tuple(map(os.fsencode, header_directories))
    return next((marker.start() for marker in _MARKER.finditer(text) if not marker[1].startswith(prefixes)), 0)
