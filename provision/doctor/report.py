"""What `doctor` returns, and its form for bug reports."""

import getpass
import os
import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from provision import __version__
from provision.host.machine import Machine
from provision.utils.checks import Report
from provision.utils.redact import redact_secrets

_HOME = re.compile(r"(?i)(/home/|/Users/|\\Users\\)[^/\\\s:;'\"`]+")


class InstalledComponent(msgspec.Struct, frozen=True, kw_only=True):
    """An installed component. `used` marks the one that a build would use."""

    name: str
    version: str
    path: str
    used: bool = True


class Diagnosis(Report, frozen=True, kw_only=True):
    """`ok` is false on a machine with no usable GPU."""

    host: str
    machine: Machine
    toolkits: tuple[InstalledComponent, ...]
    compilers: tuple[InstalledComponent, ...]
    python: InstalledComponent | None
    torch: InstalledComponent | None

    @property
    def summary(self) -> str:
        failures = sum(check.status == "failed" for check in self.checks)
        ran = "a kernel ran on the GPU" if self.ran_on_gpu else "no kernel ran on a GPU"
        return f"{failures} of {len(self.checks)} checks failed; {ran}"


def format_markdown(diagnosis: Diagnosis, environ: Mapping[str, str] = os.environ) -> str:
    """Format the report without user names, the host name or credentials."""

    def format_cell(text: str) -> str:
        # Outside code spans, Markdown would take `<stdin>` for a tag and `__cxx11` for emphasis.
        parts = re.split(r"(`[^`\n]*`)", _anonymize_text(text, diagnosis.host, environ))
        parts[::2] = (re.sub(r"([\\`*_<>\[\]~@#&])", r"\\\1", part) for part in parts[::2])
        return "".join(parts).replace("|", "\\|").replace("\n", "<br>")

    lines = [
        f"### `provision doctor` {__version__}: {diagnosis.summary}",
        "",
        "| Check | Status | Detail | Fix |",
        "|---|---|---|---|",
    ]
    for check in diagnosis.checks:
        status = "**failed**" if check.status == "failed" else check.status
        lines.append(
            f"| {format_cell(check.name)} | {status} | {format_cell(check.detail)} | {format_cell(check.fix or '')} |"
        )
    return "\n".join(lines)


def _anonymize_text(text: str, host: str, environ: Mapping[str, str]) -> str:
    text = redact_secrets(text, environ)
    if len(home := environ.get("HOME") or environ.get("USERPROFILE") or "") > 1:
        text = re.sub(rf"(?<![\w/.-]){re.escape(home.rstrip('/'))}(?![\w.-])", "~", text)
    users = {environ.get(name) for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")}
    with suppress(KeyError, OSError):  # a container's user may have no name
        users.add(getpass.getuser())
    for private_value, placeholder in [
        (host, "HOST"),
        (host.partition(".")[0], "HOST"),
        *((user, "USER") for user in users),
    ]:
        if private_value:
            text = re.sub(rf"(?<![^\W_]){re.escape(private_value)}(?![^\W_])", placeholder, text)
    return _HOME.sub(r"\1USER", text)
