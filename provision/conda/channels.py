"""Maps conda channel names to URLs, and configures the HTTP client for them."""

import asyncio
import atexit
import base64
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any
from urllib.parse import urlsplit

import rattler
from rattler.networking import middleware

from provision.conda.config import load_conda_settings
from provision.lock.packages import CondaPackage
from provision.utils.errors import InputError
from provision.utils.network import get_stall_timeout, override_variables, split_login
from provision.utils.threads import open_thread_pool

# A rattler thread that is still delivering a result aborts an interpreter that has begun to shut down.
atexit.register(time.sleep, 0.1)
_TOKEN = r"/t/[^/]+(?=/|$)"


class Channels:
    """rattler writes URLs into its cache and into prefixes, so it sees them without their credentials."""

    def __init__(self) -> None:
        self._settings = load_conda_settings()

    def get_url(self, channel: str) -> str:
        """The channel URL without credentials or a trailing slash."""
        base = self._settings.get_base_url(channel)
        if base is None:
            return str(rattler.Channel(channel).base_url).rstrip("/")
        if not re.match(r"(https?|file)://", base):
            raise InputError(f"the URL of channel `{channel}` is not a URL", "correct it in `.condarc`")
        return f"{_strip_credentials(base)}/{channel}"

    def get_file_url(self, package: CondaPackage) -> str:
        return f"{self.get_url(package.channel)}/{package.subdir}/{package.file}"

    def create_client(self) -> rattler.Client:
        settings = self._settings
        bases = sorted(settings.list_base_urls(), key=lambda base: len(_strip_credentials(base)), reverse=True)
        tokens = {f"{_strip_credentials(base)}/": [f"{split_login(base)[0]}/"] for base in bases if _has_token(base)}
        logins = [(urlsplit(url), login) for url, login in map(split_login, bases) if login]

        def get_authorization(host: str, path: str) -> dict[str, str] | None:
            for url, login in logins:
                if host == url.hostname and path.startswith(f"{url.path}/"):
                    return {"Authorization": "Basic " + base64.b64encode(":".join(login).encode()).decode()}
            return None

        with override_variables(settings.get_variables()):
            if not settings.verifies_tls:
                if tokens or logins:
                    hint = "set `ssl_verify` to the path of your CA bundle"
                    raise InputError("credentials in `.condarc` are not sent while `ssl_verify` is false", hint)
                return rattler.Client.from_config(rattler.Config.from_toml("tls-no-verify = true"), max_retries=2)
            return rattler.Client(
                [
                    middleware.RetryMiddleware(2),
                    middleware.MirrorMiddleware(tokens),
                    *([middleware.AddHeadersMiddleware(get_authorization)] if logins else []),
                    middleware.AuthenticationMiddleware(),
                ]
            )


def run_coroutine[T](work: Coroutine[Any, Any, T]) -> T:
    """Run the coroutine to completion, also if the calling thread has a running event loop, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with open_thread_pool(1) as workers:
            return workers.submit(asyncio.run, work).result()
    return asyncio.run(work)


async def await_with_stall_timeout[T](work: Awaitable[T], progress: Callable[[], object]) -> T:
    """Await a rattler call, which has no timeout of its own. Raises TimeoutError when `progress()` stays the same.

    A `progress()` of None means that nothing is being waited for.
    """
    task = asyncio.ensure_future(work)
    last, since, limit = None, time.monotonic(), get_stall_timeout()
    try:
        while not (await asyncio.wait([task], timeout=0.25))[0]:
            if (now := progress()) is None or now != last:
                last, since = now, time.monotonic()
            elif time.monotonic() - since > limit:
                raise TimeoutError(f"the server sent nothing for {limit} s")
        return task.result()
    finally:
        task.cancel()


def _has_token(base: str) -> bool:
    return base.startswith("http") and bool(re.search(_TOKEN, urlsplit(base).path))


def _strip_credentials(base: str) -> str:
    url = urlsplit(split_login(base)[0])
    return url._replace(path=re.sub(_TOKEN, "", url.path, count=1)).geturl() if _has_token(base) else url.geturl()
