"""Loads the signatures in `data/`."""

import enum
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from provision.explain.patterns import Pattern
from provision.explain.reader import normalize_text

_SIGNATURE_FILES = (
    "compilers",
    "resources",
    "toolkit",
    "sources",
    "driver",
    "runtime",
    "windows",
    "python",
    "packages",
    "triton",
    "requirements",
)


class Strength(enum.IntEnum):
    """The strength of a match as evidence, in descending order."""

    ERROR = 0  # this stopped the build or the program
    SYMPTOM = 1  # an error that other causes also give
    FAULT = 2  # only a warning, but of something that will fail even if the build does not
    GENERIC = 3  # an error of a whole family, which any more specific match explains better
    WARNING = 4  # often seen in builds that succeed


class MessageVariant(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Messages with one meaning, and their explanation. A variant inherits missing texts from its kind."""

    message: tuple[str, ...] = ()
    fix: tuple[str, ...] = ()
    is_exact: bool = False  # its fix replaces the advice of the compatibility check
    needs: str | None = None
    unless: str | None = None
    name_table: str | None = None  # a match counts only if this table of `data/names` has its name
    errors: tuple[str, ...] = ()
    symptoms: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    generic: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class FailureKind(MessageVariant, frozen=True, kw_only=True, forbid_unknown_fields=True):
    hides: tuple[str, ...] = ()  # kinds whose errors follow from this one
    follows: tuple[str, ...] = ()  # kinds that this one's errors follow from, when the log or its versions show them
    shared_fix: str | None = None  # a further remedy, appended to the fix of the kind and of each variant
    breaks_headers: bool = False  # it can show as any error in the toolchain's own headers
    variants: tuple[MessageVariant, ...] = ()


class Signature(msgspec.Struct, frozen=True, kw_only=True):
    kind: str
    variant: MessageVariant
    strength: Strength
    pattern: Pattern


class Catalogue(msgspec.Struct, frozen=True, kw_only=True):
    kinds: dict[str, FailureKind]
    signatures: tuple[Signature, ...]
    facts: tuple[Pattern, ...]
    successes: tuple[bytes, ...]


@cache
def load_catalogue() -> Catalogue:
    terms, facts = _read_data_file("terms"), _read_data_file("facts")
    tables = {name: table for file in _SIGNATURE_FILES for name, table in _read_data_file(file).items()}
    kinds = msgspec.convert(tables, dict[str, FailureKind])
    return Catalogue(
        kinds=kinds,
        signatures=tuple(
            signature for name, kind in kinds.items() for signature in _generate_signatures(name, kind, terms)
        ),
        facts=tuple(Pattern(source, terms) for source in facts["patterns"]),
        successes=tuple(normalize_text(text).lower() for text in facts["successes"]),
    )


def _generate_signatures(name: str, kind: FailureKind, terms: Mapping[str, str]) -> Iterator[Signature]:
    for variant in (kind, *kind.variants):
        groups = (variant.errors, variant.symptoms, variant.faults, variant.generic, variant.warnings)
        for strength, sources in zip(Strength, groups, strict=True):
            for source in chain.from_iterable(map(_expand_phrase, sources)):
                pattern = Pattern(source, terms, variant.name_table)
                yield Signature(kind=name, variant=variant, strength=strength, pattern=pattern)


def _expand_phrase(source: str) -> list[str]:
    if not source.startswith("@"):
        return [source]
    phrase, _, argument = source[1:].partition(" ")
    return [alternative.replace("$", f"(?P<name>{argument})") for alternative in _read_data_file("phrases")[phrase]]


@cache
def _read_data_file(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / "data" / f"{name}.toml").read_text(encoding="utf-8"))
