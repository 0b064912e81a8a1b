"""Built wheels that several users share: in a directory, an S3-compatible bucket, or a read-only HTTPS location."""

import os
import tempfile
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from provision.build import cache
from provision.lock.packages import Sha256, WheelFile
from provision.utils.errors import InputError, ResourceError
from provision.utils.events import Listener, Notice, report_step
from provision.utils.files import hash_file
from provision.utils.network import get_stall_timeout
from provision.utils.redact import redact_secrets

if TYPE_CHECKING:
    from obstore.store import ObjectStore

VARIABLE = "PROVISION_SHARED_CACHE"


class _Entry(msgspec.Struct, frozen=True):
    """Written after its wheel, so that a reader never finds half of an entry."""

    file: WheelFile
    sha256: Sha256


def fetch_shared_wheel(name: str, key: str, listener: Listener) -> cache.CachedWheel | None:
    """Copy the wheel for `key` into the local cache, whose lock for `key` the caller holds. A failure is a notice."""
    if not os.environ.get(VARIABLE):
        return None
    try:
        return _download_wheel(name, key, listener)
    except Exception as error:  # obstore's errors have several bases, and none may fail the build
        listener(Notice(text=f"not using the shared cache: {_summarize_error(error)}"))
        return None


def _download_wheel(name: str, key: str, listener: Listener) -> cache.CachedWheel | None:
    store = _open_store()
    try:
        entry = msgspec.json.decode(bytes(store.get(f"v1/{key}.json").bytes()), type=_Entry)
    except FileNotFoundError:
        return None
    with tempfile.TemporaryDirectory() as directory, report_step(listener, f"Fetching {name} from the shared cache"):
        with (path := Path(directory, entry.file)).open("wb") as file:
            file.writelines(store.get(f"v1/{key}/{entry.sha256}.whl").stream())
        provenance = cache.read_provenance(path) if hash_file(path) == entry.sha256 else None
        if not provenance or cache.compute_wheel_key(provenance.parts) != key:
            raise ResourceError(f"its wheel of {name} is damaged")
        return cache.store_wheel(provenance, path)


def push_wheel(wheel: Path, key: str) -> bool:
    """Return whether `wheel` was uploaded. An existing entry is never replaced."""
    if (location := os.environ.get(VARIABLE, "")).startswith("http") or not location:
        raise InputError(f"`{VARIABLE}` names no writable cache", "set it to a directory or an `s3://` URL")
    store = _open_store(create=True)
    from obstore.exceptions import AlreadyExistsError, BaseError

    entry = _Entry(file=wheel.name, sha256=hash_file(wheel))
    try:
        with suppress(FileNotFoundError):
            store.head(f"v1/{key}.json")
            return False
        store.put(f"v1/{key}/{entry.sha256}.whl", wheel)
        store.put(f"v1/{key}.json", msgspec.json.encode(entry), mode="create")
    except AlreadyExistsError:
        return False
    except (BaseError, OSError) as error:
        raise ResourceError(
            f"cannot write to the shared cache: {_summarize_error(error)}", f"check `{VARIABLE}`"
        ) from None
    return True


def _open_store(*, create: bool = False) -> "ObjectStore":
    try:
        from obstore import store
    except ImportError:
        raise InputError(
            "the shared cache needs obstore", "install provision as `cuda-provision[shared-cache]`"
        ) from None
    if "://" not in (location := os.environ[VARIABLE]):
        return store.LocalStore(Path(location).expanduser(), mkdir=create)
    options: dict[str, Any] = {
        "client_options": {"read_timeout": timedelta(seconds=get_stall_timeout()), "timeout": timedelta(hours=1)},
        "retry_config": {"max_retries": 2},
    }
    if os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true"):
        options["client_options"]["allow_http"] = True
    return store.from_url(location, **options)


def _summarize_error(error: Exception) -> str:
    return redact_secrets(str(getattr(error, "message", error))).partition("\n")[0][:300]
