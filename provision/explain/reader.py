"""Reads a saved log as overlapping blocks of plain text, in constant memory."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import BinaryIO, TextIO

from provision.utils.errors import InputError
from provision.utils.files import detect_encoding

BLOCK_SIZE = 256 * 1024
OVERLAP = 4096  # longer than any message that a signature spans
QUOTE_WIDTH = 400
ENCODING_SAMPLE_SIZE = 4096

_TERMINAL_CODES = re.compile(
    # GitHub shows a pasted escape character as U+FFFD, `cat -v` as ^[.
    r"(?:\x1b|\ufffd|\^\[)\[[0-9;?]{0,32}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|\x1b\(B"
)
_LINE_PREFIXES = re.compile(
    r"""\n(?:[ ]{0,16}+(?:
        (?:[^\t\n]{1,120}+\t[^\t\n]{1,120}+\t)?           # `gh run view --log`
          \[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,]{0,10}Z?\]?(?:[ ]\d\d[OE]\+?)?
      | \[?\d\d:\d\d:\d\d[\d.,]{0,10}\]?
      | \#\d{1,4}[ ]\d{1,6}\.\d{1,3}[ ] | \d{1,5}\.\d{1,3}[ ][ ]  # Docker
      | \d{0,3}>                                          # MSBuild, quoted mail
      | \[(?:rank|default)\d{1,5}\]: | \(\w{1,40}[ ]pid=\d{1,8}\)
      | ERROR[ ]\d\d-\d\d[ ][\d:]{8}[ ]\[[\w./]{1,80}:\d{1,5}\]  # vLLM
      | cargo:warning= | DEBUG[ ] | E[ ]{3} | │[ ]
    )){1,4}""",
    re.VERBOSE,
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_WORD_CHARACTER = re.compile(r"\w", re.ASCII)
_WORD_END = re.compile(r"""\\?"|['`]|[^!-~]""")  # what normalization drops
_MAX_WORD_LINES = 4
_IGNORED = bytes(range(33)) + b"'\"`"
_KEPT_CHARACTER = re.compile(r"""(?!["'`]|\\[^\0-\x7f]*")[!-\x7f]""")  # by `normalize_text`
_FORWARD_SLASHES = bytes.maketrans(b"\\", b"/")


def normalize_text(text: str) -> bytes:
    """Drop what differs between two copies of a message: spacing, wrapping, quotes, frames."""
    return text.encode("ascii", "ignore").replace(b'\\"', b"").translate(_FORWARD_SLASHES, _IGNORED)


class Block:
    """A block of the log: `squashed` is the normalized text to search, and the lines are for quoting."""

    def __init__(self, text: str, first_line: int, offset: int) -> None:
        self.text = text
        self.first_line = first_line
        self.offset = offset  # of `squashed`, in the whole squashed log
        self.normalized = normalize_text(text)

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(len(normalize_text(line)) for line in self._lines)]

    def _index(self, position: int) -> int:
        return bisect_right(self._starts, position) - 1

    def get_line_number(self, position: int) -> int:
        return self.first_line + self._index(position)

    def get_preceding_lines(self, position: int, line_count: int) -> list[str]:
        """The text before `position` in its line, then the lines above it, in reverse order."""
        index = self._index(position)
        line = self._lines[index]
        column = _find_column(line, position - self._starts[index])
        lines = [*self._lines[max(index - line_count + 1, 0) : index], line[:column]]
        return [line[-QUOTE_WIDTH:].strip() for line in reversed(lines)]

    def starts_word(self, position: int) -> bool:
        """Whether no identifier character precedes `normalized[position]` in its line."""
        index = self._index(position)
        line = self._lines[index]
        column = _find_column(line, position - self._starts[index])
        return not column or not _WORD_CHARACTER.match(line, column - 1)

    def find_breaks(self, position: int) -> list[int]:
        """The positions of the line breaks after `position`, up to and including that of the next space or quote."""
        index = self._index(position)
        first = self._lines[index]
        column = _find_column(first, position - self._starts[index])
        breaks = []
        for line in (first[column:], *self._lines[index + 1 : index + _MAX_WORD_LINES]):
            word = _WORD_END.split(line.strip(), maxsplit=1)
            position += len(word[0])
            breaks.append(position)
            if len(word) > 1:
                break
        return breaks

    def quote(self, start: int, end: int) -> list[str]:
        """The lines that hold `squashed[start:end]`, long ones cut down to that part."""
        return [
            _clip_line(self._lines[index], start - self._starts[index], end - self._starts[index])
            for index in range(self._index(start), self._index(end - 1) + 1)
            if self._lines[index].strip()
        ]


def _find_column(line: str, position: int) -> int:
    """The index in `line` of the character at `position` of its normalized text."""
    columns = _list_columns(line)
    return columns[max(position, 0)] if max(position, 0) < len(columns) else len(line)


@lru_cache(maxsize=4)  # one long line may hold thousands of matches
def _list_columns(line: str) -> list[int]:
    return [match.start() for match in _KEPT_CHARACTER.finditer(line)]


def _clip_line(line: str, start: int, end: int) -> str:
    line = line.strip()
    if len(line) <= QUOTE_WIDTH:
        return line
    first, last = _find_column(line, start), _find_column(line, end)
    first, last = max(first - QUOTE_WIDTH // 2, 0), last + QUOTE_WIDTH // 4
    return "..." * (first > 0) + line[first:last] + "..." * (last < len(line))


def decode_stream(stream: BinaryIO, name: str) -> Iterator[str]:
    """The text of a log in pieces, refusing one that is empty or not text."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    sample = buffered.peek()[:ENCODING_SAMPLE_SIZE]
    encoding = detect_encoding(sample[: len(sample) // 2 * 2])  # a pipe may deliver part of a code unit
    text = io.TextIOWrapper(buffered, encoding, errors="replace")
    try:
        first = text.read(BLOCK_SIZE)
        _validate_log(first, name)
        yield first
        yield from read_chunks(text)
    finally:
        text.detach().detach()  # the caller closes the stream


def read_chunks(text: TextIO) -> Iterator[str]:
    return iter(lambda: text.read(BLOCK_SIZE), "")


def _validate_log(head: str, name: str) -> None:
    if len(head) < BLOCK_SIZE and not head.strip():
        raise InputError(
            f"{name} is empty",
            hint="compilers write errors to stderr; save both with `COMMAND > build.log 2>&1`",
        )
    sample = head[:8192]
    if len(_CONTROL_CHARACTERS.findall(sample)) > len(sample) / 20:
        raise InputError(
            f"{name} is binary, not a text log",
            hint="pass the build's output; unpack an archive first: `zcat FILE | provision explain -`",
        )


def split_into_blocks(texts: Iterator[str]) -> Iterator[Block]:
    """Clean the text. Each block repeats the end of the last, so no message is cut in two."""
    carried, unfinished, first_line, offset = "", "", 0, 0
    for piece in texts:
        # Cut before a line break, so that each prefix and colour code is seen whole.
        piece = unfinished + piece
        cut = piece.rfind("\n", 1) if len(piece) >= BLOCK_SIZE else -1
        cut = cut if cut > 0 and len(piece) - cut < BLOCK_SIZE else len(piece)
        fresh, unfinished = piece[:cut], piece[cut:]
        block = Block(carried + _strip_decorations(fresh if carried else "\n" + fresh), first_line, offset)
        yield block
        carried = block.text[-OVERLAP:]
        first_line += block.text.count("\n") - carried.count("\n")
        offset += len(block.normalized) - len(normalize_text(carried))
    if unfinished:
        yield Block(carried + _strip_decorations(unfinished), first_line, offset)


def _strip_decorations(text: str) -> str:
    if "\x1b" in text or "\ufffd" in text or "^[" in text:
        text = _TERMINAL_CODES.sub("", text)
    return _LINE_PREFIXES.sub("\n", text.replace("\ufeff", "").replace("\0", ""))
