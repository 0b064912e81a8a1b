"""Keeps secrets out of messages, logs, reports and exported files."""

import os
import re
from collections.abc import Mapping

_MIN_SECRET_LENGTH = 8  # a shorter value of an inherited variable would also match ordinary text
_SECRET_NAME = re.compile(
    r"(?i)SECRET|PASSW|CREDENTIAL|TOKENS?(?![a-z])|(?<![a-z])((API)?KEY|PAT|AUTH|PASS|PASSPHRASE)(?![a-z])"
)
_RANDOM_VALUE = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])\w[\w+=-]{19,}|(hf|gh[opsu])_\w{12,}", re.ASCII)
_URL_SECRETS = (
    (r"(?<=://)(?:[^/\s]+|[^/\s:@]*:(?![0-9]+/)\S*?)@", "***@"),
    (r"(://[^\s/]+(?:/[^\s/]+){0,4}?/t/)[^/\s]+", r"\1***"),
    (r"(?i)([?&][\w-]{0,32}(?:token|key|secret|password|signature|sig|credential)=)[^&\s`'\")]+", r"\1***"),
)
_url_variable_names: set[str] = set()


def is_secret_variable(name: str, value: str) -> bool:
    """Whether a variable that was set for a build holds a secret, judging by its name or its value."""
    return bool(value) and bool(_SECRET_NAME.search(name) or _RANDOM_VALUE.fullmatch(value))


def register_secret_variable(name: str) -> None:
    """Treat the value of the environment variable `name` as a secret, whatever it is called."""
    _url_variable_names.add(name)


def list_inherited_secrets() -> list[tuple[str, str]]:
    """The names and values of this process's secret variables, longest value first."""
    names = [name for name in os.environ if name in _url_variable_names or _SECRET_NAME.search(name)]
    secrets = [(name, value) for name in names if len(value := os.environ.get(name, "")) >= _MIN_SECRET_LENGTH]
    return sorted(secrets, key=lambda secret: -len(secret[1]))


def redact_secrets(text: str, variables: Mapping[str, str] | None = None) -> str:
    """Hide the credentials of URLs, and the secret values of `variables` and of this process's variables."""
    values = [value for name, value in (variables or {}).items() if is_secret_variable(name, value) and value[3:]]
    for value in sorted([*values, *(value for _, value in list_inherited_secrets())], key=len, reverse=True):
        text = text.replace(value, "***")
    return redact_urls(text)


def redact_urls(text: str) -> str:
    """Hide `user:password@`, conda's `/t/TOKEN/` and secret query values in every URL in `text`."""
    for pattern, replacement in _URL_SECRETS if "://" in text else ():
        text = re.sub(pattern, replacement, text)
    return text
