"""Finds many patterns in one pass over a log. docs/architecture.md describes how they are written."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import count, islice

import msgspec

from provision.explain.name_tables import find_name_fields
from provision.explain.reader import Block

_MAX_MATCH_DISTANCE = 900  # the furthest that a match extends from its anchor
_GAPS = {".*": "(?P<gap>.{0,300}?)", ".+": ".{0,500}?"}
_NOT_MATCHED = re.compile(r"\s|['\"`]\??")
_WARNINGS_PER_BLOCK = 100
_CHUNK_SIZE = 8
_STRIDE = 4
_SPAN = _CHUNK_SIZE + _STRIDE - 1  # any text of this length contains a complete aligned chunk
_NEW_MESSAGE = re.compile(
    r"\.\w{1,4}(:\d+:|\(\d+[,)])|^(\[ *\d+[/%]|-- \w|FAILED:|File \"|\w*(?i:error|warning):|\d+ \|)"
)
_FAILURE_PREFIX = "!"
_MAX_MESSAGE_LINES = 4
_STARTS_FAILURE = re.compile(r"(?i:error|exception) ?:|#\s*error|CMake Error|panicked at|\berror C\d|^ERROR\b")
_WORD_GROUPS = ("name", "member")
_IDENTIFIER_SUFFIX = re.compile(rb"(?:\w+(?:[./]\w+)*)?")
_WARNS = re.compile(r"(?i:warning)[:\]]|^W\d{4} |: W |^WARNING \d")
_FAILS = re.compile(r"\b(?i:error) ?[:C]|\wError:|\bfatal\b")


class Match(msgspec.Struct, frozen=True, kw_only=True):
    position: int
    line: int
    evidence: str
    values: dict[str, str]

    @property
    def last_line(self) -> int:
        return self.line + self.evidence.count("\n")

    @property
    def has_warning_label(self) -> bool:
        return bool(_WARNS.search(self.evidence))

    @property
    def in_warning(self) -> bool:
        return self.has_warning_label and not _FAILS.search(self.evidence)

    @property
    def starts_message(self) -> bool:
        """Whether the first line of the evidence starts a message, instead of continuing a wrapped one."""
        return bool(_NEW_MESSAGE.search(self.evidence.partition("\n")[0]) or _FAILS.search(self.evidence))


class Pattern:
    """A regular expression over squashed text, and the literal that it cannot match without."""

    def __init__(self, source: str, terms: Mapping[str, str], name_table: str | None = None) -> None:
        self.source = source
        self._name_table = name_table
        self._needs_failure = source.startswith(_FAILURE_PREFIX)
        source = source.removeprefix(_FAILURE_PREFIX)
        expanded = re.sub(r"%(\w+)%", lambda term: f"(?:{terms[term[1]]})", source)
        self._expression = _NOT_MATCHED.sub("", expanded)
        self.anchor, *self._other_literals = _extract_literals(_NOT_MATCHED.sub("", re.sub(r"%\w+%", "()", source)))

    @cached_property
    def regex(self) -> re.Pattern[bytes]:
        # Escapes and classes are matched only to step over them.
        bounded = re.sub(r"\\.|\[[^\]]*\]|\.[*+]", lambda part: _GAPS.get(part[0], part[0]), self._expression)
        gaps = count()
        return re.compile(re.sub("<gap>", lambda _: f"<_{next(gaps)}>", bounded).encode(), re.IGNORECASE)

    def matches(self, block: Block, lowered: bytes) -> Iterator[Match]:
        for candidate in self._search_near_anchors(block.normalized, lowered):
            if _crosses_messages(block, candidate) or (self._needs_failure and not _is_in_failure(block, candidate)):
                continue
            for match in self._align_to_words(block, candidate):
                values = {key: value.decode() for key, value in match.groupdict().items() if value}
                fields = find_name_fields(self._name_table, values) if self._name_table else {}
                if fields is not None:
                    yield Match(
                        position=block.offset + match.start(),
                        line=block.get_line_number(match.start()),
                        evidence="\n".join(block.quote(*match.span())),
                        values={**fields, **values},
                    )
                    break

    def _align_to_words(self, block: Block, match: re.Match[bytes]) -> Iterator[re.Match[bytes]]:
        """The forms of `match` whose `name` and `member` are whole words of the log, longest first.

        Normalization removes token boundaries: `sort` must not match `sorted`, nor include the next word.
        """
        groups = match.groupdict()
        unanchored = {match.start(), *(match.end(key) for key in groups if key[0] == "_")}
        ends = [match.end()]
        for start, end in (match.span(key) for key in _WORD_GROUPS if groups.get(key)):
            if start in unanchored and not block.starts_word(start):
                return
            breaks = block.find_breaks(start)
            suffix = _IDENTIFIER_SUFFIX.match(block.normalized, end, max(end, breaks[-1]))
            word_end = min(suffix.end() if suffix else end, breaks[-1])
            if end == match.end():
                ends = [word_end, *(position for position in reversed(breaks) if position < word_end)]
            elif end != word_end and end not in breaks:
                return
        for end in ends:
            aligned = match if end == match.end() else self.regex.fullmatch(block.normalized, match.start(), end)
            if aligned:
                yield aligned

    def _search_near_anchors(self, text: bytes, lowered: bytes) -> Iterator[re.Match[bytes]]:
        start = searched = 0
        while (hit := lowered.find(self.anchor, searched)) >= 0:
            start, searched = max(start, hit - _MAX_MATCH_DISTANCE), hit + _MAX_MATCH_DISTANCE
            if any(
                lowered.find(literal, start, searched + _MAX_MATCH_DISTANCE) < 0 for literal in self._other_literals
            ):
                continue
            while match := self.regex.search(text, start, searched + _MAX_MATCH_DISTANCE):
                if match.start() >= searched:
                    break  # it may be cut short; its own anchor comes next
                yield match
                start = match.start() + 1


def _extract_literals(expression: str) -> list[bytes]:
    """The texts that every match holds, longest first."""
    remainder = re.sub(r"\\[^a-zA-Z]", lambda escape: chr(0x100 + ord(escape[0][1])), expression)
    remainder = re.sub(r"\[[^\]]*\]|\\\w|\.", "\0", remainder)
    while "(" in remainder:
        remainder = re.sub(r"\([^()]*\)", "\0", remainder)
    if "|" in remainder:
        raise ValueError(f"alternatives need a group: {expression}")
    runs = sorted(filter(None, re.split(r".(?:[?*+]|\{[\d,]+\})[?+]?|\0", remainder)), key=len, reverse=True)
    return [bytes(ord(character) & 0xFF for character in run).lower() for run in runs]


def _is_in_failure(block: Block, match: re.Match[bytes]) -> bool:
    """Whether `match` is in the text of an error or an exception, or at the start of a log that is only an excerpt."""
    for line in block.get_preceding_lines(match.start(), _MAX_MESSAGE_LINES):
        if _STARTS_FAILURE.search(line):
            return True
        if _NEW_MESSAGE.search(line) or _WARNS.search(line):
            return False
    return block.get_line_number(match.start()) == 1


def _crosses_messages(block: Block, match: re.Match[bytes]) -> bool:
    """Whether a `.*` gap of `match` extends into another message."""
    gaps = (key for key, value in match.groupdict().items() if value and key[0] == "_")
    return any(
        _NEW_MESSAGE.search(line) for key in gaps for line in block.quote(match.start(key) - 1, match.end(key))[1:]
    )


class Scanner:
    """Keeps the first match of each pattern; a match in a warning is replaced by a later one in an error."""

    def __init__(self, patterns: tuple[Pattern, ...]) -> None:
        self.matches: dict[Pattern, Match] = {}
        self._settled: set[Pattern] = set()
        self._short, self._by_chunk = _index_anchors(patterns)
        self._indexed_chunks = frozenset(self._by_chunk)

    def scan(self, block: Block, lowered: bytes) -> None:
        seen = self._indexed_chunks.intersection(_cast_to_chunks(lowered)) | self._indexed_chunks.intersection(
            _cast_to_chunks(lowered[_STRIDE:])
        )
        candidates = self._short.union(*(self._by_chunk[chunk] for chunk in seen))
        present: dict[bytes, bool] = {}
        for pattern in candidates - self._settled:
            if pattern.anchor not in present:
                present[pattern.anchor] = pattern.anchor in lowered
            if present[pattern.anchor]:
                self._search(pattern, block, lowered)

    def disable_patterns(self, patterns: Iterable[Pattern]) -> None:
        self._settled.update(patterns)

    def _search(self, pattern: Pattern, block: Block, lowered: bytes) -> None:
        for match in islice(pattern.matches(block, lowered), _WARNINGS_PER_BLOCK):
            if not match.in_warning:
                self.matches[pattern] = match
                self._settled.add(pattern)
                return
            self.matches.setdefault(pattern, match)


@cache
def _index_anchors(patterns: tuple[Pattern, ...]) -> tuple[frozenset[Pattern], Mapping[int, list[Pattern]]]:
    """The patterns whose anchors are too short to index, and the others by each chunk that their anchors may overlap.

    One search of the log per anchor would take minutes. So the log is read as 64-bit chunks, and only anchors that
    could overlap one of those chunks are searched for.
    """
    by_chunk: dict[int, list[Pattern]] = {}
    for pattern in patterns:
        for shift in range(_STRIDE if len(pattern.anchor) >= _SPAN else 0):
            (chunk,) = _cast_to_chunks(pattern.anchor[-_SPAN:][shift : shift + _CHUNK_SIZE])
            by_chunk.setdefault(chunk, []).append(pattern)
    return frozenset(pattern for pattern in patterns if len(pattern.anchor) < _SPAN), by_chunk


def _cast_to_chunks(data: bytes) -> Sequence[int]:
    return memoryview(data)[: len(data) - len(data) % _CHUNK_SIZE].cast("Q")
