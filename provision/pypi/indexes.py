"""From a Python index's name to its URL, by the user's uv and pip settings."""

import configparser
import os
import re
from collections.abc import Mapping
from pathlib import Path

from provision.compat.properties import PYPI, PYTORCH_INDEXES
from provision.recipe.model import Index
from provision.utils.errors import InputError
from provision.utils.files import MIB, parse_toml, read_text
from provision.utils.network import add_login, expand_url, get_ca_bundle_variables, get_inherited_variables

# Only these uv variables are passed on; the others could change the resolution or the install location.
_UV_FORWARDED_VARIABLES = r"UV_(INDEX_\w+_(USERNAME|PASSWORD)|KEYRING_PROVIDER|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|CREDENTIALS_DIR|HTTP_RETRIES|CONCURRENT_\w+)"  # noqa: E501


class Indexes:
    def __init__(self, named: Mapping[str, Index]) -> None:
        self._named = named
        self._pip = _load_pip_settings()
        self._uv = _load_uv_settings()

    def get_url(self, name: str) -> str | None:
        """May hold credentials. None for uv's own default."""
        called, url = self._get_configured_url(name)
        if not url:
            return None
        url = expand_url(url, f"index `{name}`")
        stem = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', called.upper())}"
        login = [os.environ.get(f"{stem}_{part}", "") for part in ("USERNAME", "PASSWORD")]
        return add_login(url, *login) if any(login) and url.startswith("http") else url

    def _get_configured_url(self, name: str) -> tuple[str, str | None]:
        """Return the name used in uv's login variables, and the URL."""
        if name == PYPI:
            variables = map(os.environ.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
            default_url = next(filter(None, (*variables, self._uv.get("index-url"), self._pip.get("index-url"))), None)
            named = re.fullmatch(r"([\w.-]+)=(\w+://.*)", default_url or "")
            return (named[1], named[2]) if named else (name, default_url)
        if name.startswith("pytorch-"):
            base = os.environ.get("PROVISION_TORCH_INDEX")
            variant = f"{(base or PYTORCH_INDEXES).rstrip('/')}/{name.removeprefix('pytorch-')}"
            return name, variant if base else self._uv.get(f"index.{name}", variant)
        if name not in self._named:
            raise InputError(f"the lock names an index `{name}` that the recipe lacks", "run `provision lock`")
        return name, self._uv.get(f"index.{name}", self._named[name].url)

    def get_variables(self) -> dict[str, str]:
        """The whole environment for a run of uv."""
        inherited = {
            name: value
            for name, value in get_inherited_variables().items()
            if re.fullmatch(_UV_FORWARDED_VARIABLES, name)
            or not name.startswith(("UV_", "PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX"))
        }
        translated = {
            "HTTPS_PROXY": self._uv.get("https-proxy") or self._pip.get("proxy"),
            "HTTP_PROXY": self._uv.get("http-proxy") or self._pip.get("proxy"),
            "UV_INSECURE_HOST": self._uv.get("allow-insecure-host")
            or " ".join(self._pip.get("trusted-host", "").split()),
            "UV_SYSTEM_CERTS": self._uv.get("system-certs") or self._uv.get("native-tls"),
            "UV_KEYRING_PROVIDER": self._uv.get("keyring-provider"),
            "NO_PROXY": self._uv.get("no-proxy", "").replace(" ", ","),
            "SSL_CLIENT_CERT": self._pip.get("client-cert"),
        }
        settings = {name: value for name, value in translated.items() if value and name.lower() not in inherited}
        return settings | inherited | get_ca_bundle_variables(self._pip.get("cert"))


def _load_pip_settings() -> dict[str, str]:
    """pip's `[global]` and `[install]`, from its files in its order, then from its variables."""
    import platformdirs

    name = "pip.ini" if os.name == "nt" else "pip.conf"
    directories = [*platformdirs.site_config_dir("pip", False, multipath=True).split(os.pathsep), "/etc"]
    config_file = os.environ.get("PIP_CONFIG_FILE")
    if not (config_file and os.path.exists(config_file)):
        legacy = Path.home() / ("pip" if os.name == "nt" else ".pip")
        directories += [str(legacy), platformdirs.user_config_dir("pip", False, roaming=True)]
    paths = (
        []
        if config_file == os.devnull
        else [*(Path(directory, name) for directory in directories), Path(config_file or "")]
    )
    parser = configparser.RawConfigParser(strict=False)
    for path in filter(os.path.isfile, paths):
        try:
            parser.read_string(read_text(path, MIB))
        except configparser.Error:  # its text quotes the line, which may hold a password
            raise InputError(f"{path}: not a valid pip configuration", "check it with `pip config list`") from None
    settings = [
        item for section in ("global", "install") if parser.has_section(section) for item in parser.items(section)
    ]
    variables = get_inherited_variables().items()
    settings += [(name[4:].lower(), value) for name, value in variables if name.startswith("PIP_") and value]
    return {key.replace("_", "-").removeprefix("--"): value for key, value in settings}


def _load_uv_settings() -> dict[str, str]:
    """The system's and the user's `uv.toml`. A project's own belongs to that project's environment."""
    import platformdirs

    system = Path(os.environ.get("PROGRAMDATA", "") if os.name == "nt" else "/etc", "uv", "uv.toml")
    user = platformdirs.user_config_path("uv", False, roaming=True) / "uv.toml"
    config_file = os.environ.get("UV_CONFIG_FILE")
    settings: dict[str, str] = {}
    for path in filter(os.path.isfile, [Path(config_file)] if config_file else [system, user]):
        document = parse_toml(read_text(path, MIB), path)
        try:
            merged = dict(document)
            for index in reversed(document.get("index", ())):  # the first wins
                merged[f"index.{index.get('name')}"] = index["url"]
                if index.get("default"):
                    merged["index-url"] = f"{index.get('name', PYPI)}={index['url']}"
            merged |= document.get("pip", {})
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{path}: not a valid uv configuration", "write each index as `[[index]]` with a `url`"
            ) from None
        for key, value in merged.items():
            settings[key] = (
                " ".join(map(str, value)) if isinstance(value, list) else "1" if value is True else str(value or "")
            )
    return settings
