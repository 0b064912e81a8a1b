"""The user-facing errors, each with its exit status."""

from provision.utils.redact import redact_secrets


class ProvisionError(Exception):
    """`message` states the problem and `hint` the fix. Neither contains a credential."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        self.message = redact_secrets(message)
        self.hint = redact_secrets(hint) if hint else None
        super().__init__(self.message)


class RefusedError(ProvisionError):
    """A negative result: a conflict, a failed check or build, or a stale lock."""


class InputError(ProvisionError):
    """A file or an argument is malformed."""

    exit_status = 2


class ResourceError(ProvisionError):
    """A network, disk or permission error."""

    exit_status = 3


def suggest_name(name: str, known: "list[str] | tuple[str, ...]") -> str:
    """A hint with the entry of `known` that is closest to `name`, or all entries if none is close."""
    import difflib

    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean `{nearest[0]}`?" if nearest else "known: " + ", ".join(f"`{option}`" for option in known)
