"""Conda channels and Python indexes on one loopback server, and the settings that lead `provision` to it."""

import hashlib
import json
import os
import re
from collections import defaultdict
from html import escape
from urllib.parse import quote

from packaging.utils import canonicalize_name

from tests.support.archives import UPLOADED
from tests.support.server import Server

_SETTINGS = r"(?i)(CONDA|UV_|PIP_|PROVISION_|RATTLER_|XDG_).*|NETRC|(HTTPS?|ALL)_PROXY"


class Mirror(Server):
    """Channels lie under `/conda/`. The index `pypi` is `/pypi/`, and `pytorch-cu118` is `/whl/cu118/`."""

    def __init__(self):
        super().__init__()
        self._records = defaultdict(dict)  # (channel, subdir) -> file -> record
        self._links = defaultdict(dict)  # page -> file -> anchor

    def add_conda(self, channel, *archives, sha256=True):
        """Publish `archives`, in place of any of the same file name."""
        for archive in archives:
            subdir = archive.record["subdir"]
            record = {key: value for key, value in archive.record.items() if sha256 or key != "sha256"}
            self._records[channel, subdir][archive.file] = record
            self.files[f"/conda/{channel}/{subdir}/{archive.file}"] = archive.data

    def add_wheels(self, index, *distributions, hashes=True, metadata=True, host=None, uploaded=UPLOADED):
        """Publish wheels or sdists. With `host`, another Server, the files lie there and only the links here."""
        store = host or self
        for distribution in distributions:
            path = f"{_get_index_path(index)}/files/{distribution.file}"
            store.files[path] = distribution.data
            href = (
                (host.url if host else "") + quote(path) + (f"#{_format_digest(distribution.data)}" if hashes else "")
            )
            attributes = f' data-upload-time="{uploaded}"' if uploaded else ""
            if metadata and distribution.metadata:
                store.files[f"{path}.metadata"] = distribution.metadata
                attributes += f' data-core-metadata="{_format_digest(distribution.metadata)}"'
            page = f"{_get_index_path(index)}/{canonicalize_name(distribution.name)}/"
            self._links[page][distribution.file] = f'<a href="{href}"{attributes}>{escape(distribution.file)}</a><br/>'

    def remove_packages(self, pattern):
        """Remove every package whose path holds the regular expression `pattern`."""
        for path in [path for path in self.files if re.search(pattern, path)]:
            del self.files[path]
            directory, _, file = path.rpartition("/")
            self._records.get(tuple(directory.removeprefix("/conda/").rsplit("/", 1)), {}).pop(file, None)
            for page, links in self._links.items():
                if page.startswith(directory.removesuffix("files")):
                    links.pop(file, None)

    def index_url(self, index):
        return self._get_base_url() + _get_index_path(index)

    def get_variables(self, directory, inherited=os.environ):
        """All variables for a process that sees only this mirror, with its home and cache in `directory`.

        They hold the `login` and the `token` that are set now.
        """
        home = directory / "home"
        home.mkdir(parents=True, exist_ok=True)
        token = f"/t/{self.token}" if self.token else ""
        (home / ".condarc").write_text(f"channel_alias: {self._get_base_url()}{token}/conda\n")
        return {name: value for name, value in inherited.items() if not re.fullmatch(_SETTINGS, name)} | {
            "HOME": str(home),
            "CONDARC": str(home / ".condarc"),
            "PIP_CONFIG_FILE": os.devnull,
            "UV_DEFAULT_INDEX": self.index_url("pypi"),
            "PROVISION_TORCH_INDEX": f"{self._get_base_url()}/whl",
            "PROVISION_WHEEL_MIRROR": f"{self._get_base_url()}/makers",
            "PROVISION_CACHE_DIR": str(directory / "cache"),
        }

    def find(self, path):
        if match := re.fullmatch(r"/conda/(.+)/([\w-]+)/repodata\.json", path):
            if any(channel == match[1] for channel, _ in self._records):
                return 200, _render_repodata(match[2], self._records.get(match.groups(), {}))
        elif self._links.get(path):
            return 200, "\n".join(["<!DOCTYPE html><html><body>", *self._links[path].values(), "</body>"]).encode()
        if path.startswith("/whl/") and path not in self.files:  # as the PyTorch indexes answer
            return 403, b"<Error><Code>AccessDenied</Code></Error>"
        return super().find(path)

    def _get_base_url(self):
        login = ":".join(quote(part, safe="") for part in self.login) + "@" if self.login else ""
        return self.url.replace("//", f"//{login}")


def _get_index_path(index):
    return f"/{index}".replace("/pytorch-", "/whl/")


def _format_digest(data):
    return f"sha256={hashlib.sha256(data).hexdigest()}"


def _render_repodata(subdir, records):
    document = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}}
    for file, record in records.items():
        document["packages.conda" if file.endswith(".conda") else "packages"][file] = record
    return json.dumps(document).encode()
