"""Downloading one file that an index links to, with that index's credentials and the user's proxy and CA."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from provision.pypi.indexes import Indexes
from provision.utils.errors import ResourceError
from provision.utils.events import ProgressCallback
from provision.utils.network import NETWORK_HINT, get_stall_timeout, retry_attempts, split_login


class NotFoundError(ResourceError):
    """The server answered that the file does not exist."""


def check_url_exists(url: str, indexes: Indexes, *, offline: bool = False) -> bool:
    """Request `url` without reading its content."""
    if offline:
        raise ResourceError(f"cannot look up `{url.rpartition('/')[2]}` offline", "run once without `--offline`")
    try:
        download_file(split_login(url)[0], url, None, indexes, lambda completed, total: None)
    except NotFoundError:
        return False
    return True


def download_file(url: str, index: str | None, path: Path | None, indexes: Indexes, advance: ProgressCallback) -> None:
    """`index` is the index's URL. Its login is sent to its own server only. Without `path`, the content is not read."""
    from urllib.request import url2pathname

    import requests

    if url.startswith("file:"):
        if not (source := Path(url2pathname(urlsplit(url).path))).is_file():
            raise NotFoundError(f"`{source}` does not exist", "check the path")
        if path:
            shutil.copyfile(source, path)
        return
    index_url, login = split_login(index or "")
    settings, url_parts = indexes.get_variables(), urlsplit(url)
    insecure = {host.rpartition("://")[2].rstrip("/") for host in settings.get("UV_INSECURE_HOST", "").split()}
    trust = settings.get("SSL_CERT_FILE") or settings.get("SSL_CERT_DIR") or True
    options: dict[str, Any] = {
        # As bytes, or requests would send them as Latin-1, and uv as UTF-8.
        "auth": tuple(map(str.encode, login)) if login and urlsplit(index_url)[:2] == url_parts[:2] else None,
        "verify": False if insecure & {url_parts.hostname, url_parts.netloc} else trust,
        "cert": settings.get("SSL_CLIENT_CERT"),
        "headers": {"Accept-Encoding": "identity"},
        "timeout": get_stall_timeout(),
    }
    if options["verify"] is False:  # the user's `trusted-host` asks for this
        warnings.filterwarnings("ignore", "Unverified HTTPS request")
    proxy = settings.get(f"{url_parts.scheme.upper()}_PROXY")
    if proxy and not requests.utils.should_bypass_proxies(url, settings.get("NO_PROXY")):
        options["proxies"] = {url_parts.scheme: proxy}

    def is_transient(error: BaseException) -> bool:
        if not isinstance(error, requests.RequestException):
            return False
        return error.response is None or error.response.status_code not in (401, 403, 404)

    try:
        for attempt in retry_attempts(is_transient):
            with attempt, requests.get(url, stream=True, **options) as response, open(path or os.devnull, "wb") as file:
                response.raise_for_status()
                for chunk in response.iter_content(1 << 20) if path else ():
                    file.write(chunk)
                    advance(file.tell(), int(response.headers.get("Content-Length", 0)))
    except requests.RequestException as error:
        # S3 answers 403 for a missing file, unless the request has credentials.
        status = error.response.status_code if error.response is not None else None
        error_type = NotFoundError if status == 404 or (status == 403 and not login) else ResourceError
        raise error_type(f"cannot download `{url_parts.path.rpartition('/')[2]}`: {error}", NETWORK_HINT) from None
