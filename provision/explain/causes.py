"""Decides which of a log's findings are causes, and in what order."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from provision.compat.check import check_compatibility
from provision.compat.stack import Conflict
from provision.explain.findings import LogFindings, SignatureMatch
from provision.explain.log_stack import format_driver_api_version, infer_stack
from provision.explain.patterns import Match
from provision.explain.signatures import FailureKind, MessageVariant, Strength, load_catalogue
from provision.utils.redact import redact_secrets

_TOOLCHAIN_HEADER = re.compile(r"include/c\+\+/|/MSVC/|/torch/include/|(?i:cuda)[\w./-]*/include/")


class Cause(msgspec.Struct, frozen=True, kw_only=True):
    """`evidence` is the log's own text, which starts on `line`."""

    kind: str
    message: str
    evidence: str
    line: int
    fix: str


def determine_causes(findings: LogFindings) -> tuple[Cause, ...]:
    candidates = sorted(
        (signature_match for signature_match in findings.signature_matches if _is_relevant(signature_match, findings)),
        key=_rank_match,
    )
    if not candidates:
        return _infer_causes_from_versions(findings)
    if candidates[0].strength == Strength.GENERIC:
        return _infer_causes_from_versions(findings) or (_make_cause_from_matches(candidates[:1], findings),)
    # Weaker matches are consequences of the strongest, or noise. They still provide versions.
    kinds = dict.fromkeys(
        candidate.signature.kind for candidate in candidates if candidate.strength == candidates[0].strength
    )
    causes = (
        _make_cause_from_matches([candidate for candidate in candidates if candidate.signature.kind == kind], findings)
        for kind in kinds
        if not any(_is_consequence(kind, other) for other in kinds)
    )
    first_by_kind: dict[str, Cause] = {}
    for cause in causes:
        first_by_kind.setdefault(cause.kind, cause)
    return tuple(first_by_kind.values())


def format_conflict_fix(conflict: Conflict) -> str:
    """Format the fix of a compatibility conflict, with the steps to apply it."""
    return (
        f"{conflict.fix}: {get_generic_fix(conflict.kind)}" if conflict.kind in load_catalogue().kinds else conflict.fix
    )


def get_generic_fix(kind: str, **fields: str) -> str:
    return _format_first_template(load_catalogue().kinds[kind].fix, fields)


def _is_relevant(signature_match: SignatureMatch, findings: LogFindings) -> bool:
    variant, strength, match = signature_match.signature.variant, signature_match.strength, signature_match.match
    if (variant.needs and variant.needs not in findings.facts) or variant.unless in findings.facts:
        return False
    error = findings.first_compile_error
    if strength == Strength.ERROR:
        return True
    if strength == Strength.SYMPTOM:
        return not _follows_other_error(match, error)
    if strength == Strength.GENERIC:
        is_in_error = error is None or (match.last_line >= error.line and not _follows_other_error(match, error))
        return is_in_error and not match.has_warning_label
    # A warning is not the cause of a build that has an unrelated error.
    if strength == Strength.FAULT:
        return error is None
    return error is None and "other_error" not in findings.facts and findings.last_success < match.position


def _follows_other_error(match: Match, error: Match | None) -> bool:
    """Whether `match` is in a later message than `error`, whose text may be wrapped to the next line."""
    if error is None:
        return False
    distance = match.line - error.last_line
    return distance > 1 or (distance == 1 and match.starts_message)


def _rank_match(signature_match: SignatureMatch) -> tuple[Strength, int, bool, bool]:
    """The first error ranks highest; within one line, the most specific variant."""
    variant = signature_match.signature.variant
    return signature_match.strength, signature_match.match.line, variant.needs is None, isinstance(variant, FailureKind)


def _is_consequence(kind: str, other: str) -> bool:
    kinds = load_catalogue().kinds
    return other in kinds[kind].follows or kind in kinds[other].hides


def _make_cause_from_matches(signature_matches: Sequence[SignatureMatch], findings: LogFindings) -> Cause:
    kind, variant, match = (
        signature_matches[0].signature.kind,
        signature_matches[0].signature.variant,
        signature_matches[0].match,
    )
    values = findings.facts | {
        name: text
        for signature_match in reversed(signature_matches)
        if signature_match.match.values.get("name") in (None, match.values.get("name")) or "name" not in match.values
        for name, text in signature_match.match.values.items()
    }
    conflicts = check_compatibility(infer_stack(values)).conflicts
    if deeper := next(
        (conflict for conflict in conflicts if conflict.kind in load_catalogue().kinds[kind].follows), None
    ):
        return _make_cause(deeper.kind, MessageVariant(), match, values, deeper)
    return _make_cause(
        kind, variant, match, values, next((conflict for conflict in conflicts if conflict.kind == kind), None)
    )


def _infer_causes_from_versions(findings: LogFindings) -> tuple[Cause, ...]:
    """An unknown error in a toolchain header is attributed to a conflict among the versions in the log."""
    error = findings.first_compile_error
    if not error or not _TOOLCHAIN_HEADER.search(error.evidence.partition("error")[0].replace("\\", "/")):
        return ()
    kinds = load_catalogue().kinds
    return tuple(
        _make_cause(conflict.kind, MessageVariant(), error, findings.facts, conflict)
        for conflict in check_compatibility(infer_stack(findings.facts)).conflicts
        if conflict.kind in kinds and kinds[conflict.kind].breaks_headers
    )[:1]


def _make_cause(
    kind: str, variant: MessageVariant, match: Match, values: Mapping[str, str], conflict: Conflict | None
) -> Cause:
    if "driver_api" in values:
        values = {**values, "driver_cuda": format_driver_api_version(int(values["driver_api"]))}
    kind_defaults = load_catalogue().kinds[kind]
    fix = _format_first_template(variant.fix or kind_defaults.fix, values)
    if kind_defaults.shared_fix:
        fix = f"{fix}; {kind_defaults.shared_fix}"
    return Cause(
        kind=kind,
        message=_format_first_template(variant.message or kind_defaults.message, values),
        evidence=redact_secrets(match.evidence),
        line=match.line,
        fix=f"{conflict.message}, so {conflict.fix}: {fix}" if conflict and not variant.is_exact else fix,
    )


def _format_first_template(templates: Sequence[str], values: Mapping[str, str]) -> str:
    """The first template whose every field is known. The last has no fields."""
    for template in templates[:-1]:
        with suppress(KeyError):
            return template.format_map(values)
    return templates[-1]
