"""The user's conda settings, which rattler does not read: mirrors, proxies and the CA."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from provision.utils.errors import InputError
from provision.utils.files import MIB, read_text
from provision.utils.network import expand_url, get_ca_bundle_variables

_FALSE = ("false", "no", "off", "0")
_NO_BUNDLE = (*_FALSE, "true", "yes", "on", "1", "truststore", "<system>")


class CondaSettings(msgspec.Struct, frozen=True, kw_only=True):
    channel_alias: str | None = None
    custom_channels: dict[str, str] = {}
    proxy_servers: dict[str, str | bool | None] = {}
    ssl_verify: str | bool = True

    def get_base_url(self, channel: str) -> str | None:
        """The URL that `channel` lies under; None for rattler's default. As in conda, the longest name wins."""
        names = [name for name in self.custom_channels if f"{channel}/".startswith(f"{name.strip('/')}/")]
        base = self.custom_channels[max(names, key=len)] if names else self.channel_alias
        return expand_url(base, f"channel `{channel}`").rstrip("/") if base else None

    def list_base_urls(self) -> Iterator[str]:
        """Each custom channel's whole URL, since channels on one server may each have their own credential."""
        for name in (*self.custom_channels, ""):
            with suppress(InputError):  # it is reported if that channel is used
                if base := self.get_base_url(name):
                    yield f"{base}/{name.strip('/')}".rstrip("/")

    @property
    def verifies_tls(self) -> bool:
        return str(self.ssl_verify).lower() not in _FALSE

    def get_variables(self) -> dict[str, str]:
        """These settings as the variables that rattler's HTTP client reads."""
        proxies = {
            f"{scheme.upper()}_PROXY": expand_url(url, "the proxy in `.condarc`")
            for scheme, url in self.proxy_servers.items()
            if scheme in ("http", "https") and isinstance(url, str)
        }
        return proxies | get_ca_bundle_variables(
            None if str(self.ssl_verify).lower() in _NO_BUNDLE else str(self.ssl_verify)
        )


def load_conda_settings() -> CondaSettings:
    merged: dict[str, Any] = {}
    for path in filter(os.path.isfile, _list_config_paths()):
        for key, value in _read_config_file(path).items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    for key in ("channel_alias", "ssl_verify"):
        if value := os.environ.get(f"CONDA_{key.upper()}"):
            merged[key] = value
    return CondaSettings(**merged)


def _list_config_paths() -> list[Path]:
    """conda's own order, in which a later file wins."""
    home = Path.home()
    system = ["C:/ProgramData/conda"] if os.name == "nt" else ["/etc/conda", "/var/lib/conda"]
    executable, config_home = os.environ.get("CONDA_EXE"), os.environ.get("XDG_CONFIG_HOME")
    root = os.environ.get("CONDA_ROOT") or (executable and Path(executable).parent.parent)
    directories = [*system, root, config_home and Path(config_home, "conda"), home / ".config/conda", home / ".conda"]

    def list_config_files(directory: str | Path | None) -> list[Path]:
        if not directory:
            return []
        return [
            Path(directory, ".condarc"),
            Path(directory, "condarc"),
            *sorted(Path(directory, "condarc.d").glob("*.y*ml")),
        ]

    paths = [*(path for directory in directories for path in list_config_files(directory)), home / ".condarc"]
    return [
        *paths,
        *list_config_files(os.environ.get("CONDA_PREFIX")),
        Path(os.environ.get("CONDARC", "")).expanduser(),
    ]


def _read_config_file(path: Path) -> dict[str, Any]:
    import yaml

    try:
        document = yaml.safe_load(read_text(path, MIB)) or {}
        if isinstance(document, dict):
            document = {key: value for key, value in document.items() if value is not None}
        settings = msgspec.convert(document, CondaSettings)
    except yaml.YAMLError as error:
        # PyYAML's own text quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"{path}: not valid YAML" + (f" at line {mark.line + 1}" if mark else ""), "fix it") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}", "fix that setting") from None
    return {key: getattr(settings, key) for key in settings.__struct_fields__ if key in document}
