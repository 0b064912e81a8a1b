"""Shared by conda channels and Python indexes: timeouts, retries and credentials in URLs."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from provision.utils.errors import InputError
from provision.utils.redact import register_secret_variable

if TYPE_CHECKING:
    import stamina

MAX_ATTEMPTS = 3
NETWORK_HINT = "check the network, and your mirror, proxy and credential settings; finished downloads are kept"
_environ_lock = threading.Lock()


def get_stall_timeout() -> int:
    """The seconds that a server may send no data. A slow download never times out."""
    seconds = os.environ.get("PROVISION_STALL_SECONDS") or "30"
    if not seconds.isdecimal() or not int(seconds):
        raise InputError(f"`PROVISION_STALL_SECONDS` is `{seconds}`", "set it to an integer number of seconds")
    return int(seconds)


def expand_url(url: str, description: str) -> str:
    """A URL from a setting, with its `${VARIABLES}` filled in. An error never quotes it."""
    if unset := [name for name in re.findall(r"\$\{(\w+)\}", url) if name not in os.environ]:
        raise InputError(f"the URL of {description} needs the variable `{unset[0]}`, which is not set", "set it")

    # Some registries take a token as a part of the path, where only its variable identifies it.
    if not url.startswith("file:"):
        for name in re.findall(r"\$\{?(\w+)", re.sub(r"^\s*(\w+://)?[^/]*", "", url)):
            register_secret_variable(name)

    def substitute_variable(login: re.Match[str]) -> str:
        return re.sub(r"\$\{?(\w+)\}?", lambda name: _quote_secret(os.environ.get(name[1])) or name[0], login[0])

    url = os.path.expandvars(re.sub(r"(?<=://)[^/]*@", substitute_variable, url.strip()))
    try:
        parts = urlsplit(url)
        valid = parts.port != 0 and "@" not in parts.query + parts.fragment and not re.search(r"\s", parts.netloc)
    except ValueError:
        valid = False
    if not valid:
        hint = "in a user name or password, write `/` as `%2F`, `#` as `%23`, `?` as `%3F` and a space as `%20`"
        raise InputError(f"the URL of {description} is not a valid URL", hint)
    return url


def add_login(url: str, user: str, password: str) -> str:
    parts = urlsplit(split_login(url)[0])
    return parts._replace(netloc=f"{quote(user, safe='')}:{quote(password, safe='')}@{parts.netloc}").geturl()


def _quote_secret(secret: str | None) -> str | None:
    return secret and quote(unquote(secret), safe="")


def get_inherited_variables() -> dict[str, str]:
    with _environ_lock:
        return dict(os.environ)


@contextmanager
def override_variables(values: Mapping[str, str]) -> Iterator[None]:
    """rattler reads its proxy and CA only from the process's variables. Concurrent uv processes do not see them."""
    with _environ_lock:
        before = {name: os.environ.get(name) for name in values}
        os.environ.update(values)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def split_login(url: str) -> tuple[str, tuple[str, str] | None]:
    """The URL without its `user:password@`, and those two."""
    parts = urlsplit(url)
    login, at, host = parts.netloc.rpartition("@")
    user, _, password = login.partition(":")
    return urlunsplit(parts._replace(netloc=host)), (unquote(user), unquote(password)) if at else None


def get_ca_bundle_variables(*configured: str | None) -> dict[str, str]:
    """`SSL_CERT_FILE`, the one name that rattler and uv read, from a tool's own setting or the usual variables."""
    candidates = (
        *configured,
        *map(get_inherited_variables().get, ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")),
    )
    bundle = next(filter(None, candidates), None)
    if bundle and not os.path.exists(bundle := os.path.expanduser(bundle)):
        raise InputError(f"the CA bundle `{bundle}` does not exist", "correct the setting that names it")
    return {"SSL_CERT_DIR" if os.path.isdir(bundle) else "SSL_CERT_FILE": bundle} if bundle else {}


def retry_attempts(is_transient: Callable[[BaseException], bool]) -> Iterator["stamina.Attempt"]:
    """The retry policy of every download: `for attempt in retry_attempts(...): with attempt: ...`."""
    import stamina

    stamina.instrumentation.set_on_retry_hooks([])  # the default logs each retry to stderr
    return iter(
        stamina.retry_context(on=is_transient, attempts=MAX_ATTEMPTS, timeout=None, wait_initial=1, wait_jitter=0)
    )
