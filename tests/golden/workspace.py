"""The directory, mirror and commands that both write the golden files and check them."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.interpreters import get_interpreter

GOLDEN_DIRECTORY = Path(__file__).parent
PYTHON_VERSION = "3.11"
# State files fingerprint file sizes, so every workspace path has the same length.
ROOT_LENGTH = 140

# In execution order. Each is run with `--json`.
COMMANDS = {
    "plan": "plan every-key.toml",
    "plan-conflict": "plan conflict.toml",
    "lock-stale": "lock --check",
    "lock": "lock provision.toml every-key.toml",
    "lock-current": "lock --check",
    "create-conflict": "create conflict.toml --prefix unused",
    "create": "create --no-verify",
    "create-unchanged": "create --no-verify",
    "verify": "verify",
    "build": "build local --wheel wheels",
    "doctor": "doctor --python .provision/env --gpu 9.0",
    "explain": "explain build.log",
    "export": "export --format pylock",
    "pack": "pack --output provision.pack",
    "create-from-pack": "create --from-pack provision.pack --prefix unpacked --no-verify",
    "list": "list",
    "cache-info": "cache info",
    "cache-prune": "cache prune",
    "remove": "remove",
    "input-error": "plan missing.toml",
    "init": "init --from requirements.txt --cuda 12.8 --offline",
}


class Workspace:
    """Unpacks `inputs.tar.xz`: the project's sources, and the files that the empty `mirror` then serves."""

    def __init__(self, parent_directory, mirror, python=sys.executable):
        self.root = Path(str(parent_directory.resolve() / "w").ljust(ROOT_LENGTH, "w"))
        assert len(str(self.root)) == ROOT_LENGTH, f"{parent_directory} is too long: pass a shorter --basetemp"
        self.mirror, self.python = mirror, python
        self.project = self.root / "project"
        self.prefix = self.project / ".provision/env"
        self.placeholders = {b"{ROOT}": os.fsencode(self.root), b"{MIRROR}": mirror.url.encode()}
        # CUDA_HOME keeps `doctor` from compiling with the machine's own toolkit.
        self.variables = mirror.get_variables(self.root) | {"PATH": os.defpath, "CUDA_HOME": str(self.prefix / "cuda")}
        (self.root / "golden-python").symlink_to(get_interpreter(PYTHON_VERSION))
        with tarfile.open(GOLDEN_DIRECTORY / "inputs.tar.xz") as archive:
            for member in archive:
                if member.name.startswith("mirror/"):
                    url_path = member.name.removeprefix("mirror").removesuffix("index.html")
                    mirror.files[url_path] = archive.extractfile(member).read()
                else:
                    archive.extract(member, self.root, filter="data")
        self.copy_golden_files("provision.toml", "every-key.toml")

    def copy_golden_files(self, *names):
        for name in names:
            (self.project / name).write_bytes(self.expand_placeholders((GOLDEN_DIRECTORY / name).read_bytes()))

    def expand_placeholders(self, content):
        for placeholder, value in self.placeholders.items():
            content = content.replace(placeholder, value)
        return content

    def insert_placeholders(self, content):
        for placeholder, value in self.placeholders.items():
            content = content.replace(value, placeholder)
        return content

    def run_provision(self, *arguments, cwd=None):
        command = [self.python, "-m", "provision", *arguments]
        return subprocess.run(command, cwd=cwd or self.project, env=self.variables, capture_output=True, text=True)

    def run_json_command(self, name):
        """Return the exit status and the JSON, with placeholders, of `COMMANDS[name]`."""
        cwd = self.project / "imported" if name == "init" else self.project
        result = self.run_provision(*COMMANDS[name].split(), "--json", cwd=cwd)
        assert result.stdout, result.stderr
        text = re.sub(r"https://[^/]+/whl", "{TORCH_INDEX}", result.stdout)
        output = json.loads(self.insert_placeholders(text.encode()))
        return {"exit_status": result.returncode, "output": output}

    def restore_environment(self):
        """Recreate the golden environment at `prefix`, as the release would have written it there."""
        manifest = json.loads((GOLDEN_DIRECTORY / "environment-manifest.json").read_bytes())
        self.prefix.mkdir(parents=True)
        contents = {}
        with tarfile.open(GOLDEN_DIRECTORY / "environment.tar.xz") as archive:
            for member in archive:
                if member.issym():
                    target = self.expand_placeholders(os.fsencode(member.linkname))
                    (self.prefix / member.name).symlink_to(os.fsdecode(target))
                else:
                    archive.extract(member, self.prefix, filter="data")
        for name in manifest:
            directory = GOLDEN_DIRECTORY if name.startswith("provision-meta/") else self.prefix
            contents[name] = self.expand_placeholders((directory / name).read_bytes())
        _update_digests(contents, {name: bytes.fromhex(entry["sha256"]) for name, entry in manifest.items()})
        for name, content in contents.items():
            (self.prefix / name).write_bytes(content)
            os.utime(self.prefix / name, ns=(manifest[name]["mtime_ns"],) * 2)


def _update_digests(contents, recorded_digests):
    """Replace the recorded SHA-256 of each file that a substitution changed, wherever another file quotes it."""
    while changed := {
        name: digest
        for name, content in contents.items()
        if (digest := hashlib.sha256(content).digest()) != recorded_digests[name]
    }:
        for name, digest in changed.items():
            for old, new in zip(_encode_digest(recorded_digests[name]), _encode_digest(digest), strict=True):
                contents.update({path: content.replace(old, new) for path, content in contents.items()})
            recorded_digests[name] = digest


def _encode_digest(digest):
    """As state files write it, and as a wheel's RECORD does."""
    return digest.hex().encode(), base64.urlsafe_b64encode(digest).rstrip(b"=")
