"""Scans a log once for signatures and stack versions."""

from collections.abc import Iterator

import msgspec

from provision.explain.patterns import Match, Scanner
from provision.explain.reader import split_into_blocks
from provision.explain.signatures import Signature, Strength, load_catalogue


class SignatureMatch(msgspec.Struct, frozen=True, kw_only=True):
    signature: Signature
    match: Match

    @property
    def strength(self) -> Strength:
        """An error pattern on a warning line is weak evidence."""
        stated = self.signature.strength
        return Strength.WARNING if stated < Strength.FAULT and self.match.in_warning else stated


class LogFindings(msgspec.Struct, frozen=True, kw_only=True):
    signature_matches: tuple[SignatureMatch, ...]
    facts: dict[str, str]
    first_compile_error: Match | None
    last_success: int  # its position, or -1


def read_findings(texts: Iterator[str]) -> LogFindings:
    known = load_catalogue()
    scanner = Scanner((*known.facts, *(signature.pattern for signature in known.signatures)))
    last_success = -1
    for block in split_into_blocks(texts):
        lowered = block.normalized.lower()
        scanner.scan(block, lowered)
        if (last_offset := max(map(lowered.rfind, known.successes))) >= 0:
            last_success = block.offset + last_offset
        if any("compile_error" in match.values for match in scanner.matches.values()):
            # After the first compile error, only a known error still counts.
            scanner.disable_patterns(
                signature.pattern for signature in known.signatures if signature.strength > Strength.ERROR
            )

    stated = [scanner.matches[pattern] for pattern in known.facts if pattern in scanner.matches]
    errors = [match for match in stated if "compile_error" in match.values]
    return LogFindings(
        signature_matches=tuple(
            SignatureMatch(signature=signature, match=scanner.matches[signature.pattern])
            for signature in known.signatures
            if signature.pattern in scanner.matches
        ),
        facts={name: value for match in reversed(stated) for name, value in match.values.items()},
        first_compile_error=min(errors, key=lambda match: match.line, default=None),
        last_success=last_success,
    )
