"""A project directory on the fake stack, and ways to compare environments."""

import hashlib
import os
import time

from provision import api
from provision.lock.file import read_lock
from tests.support.fake_stack import CUDA_RECIPE, PYTHON
from tests.support.projects import EventRecorder


class Project:
    def __init__(self, directory):
        self.directory, self.prefix, self.recipe = directory, directory / "env", directory / "provision.toml"
        self.lock = directory / "provision.lock"
        self.site = self.prefix / f"lib/python{PYTHON}/site-packages"
        self.events = EventRecorder()
        self.write()

    def write(self, stack=CUDA_RECIPE, **dependencies):
        lists = "".join(f"{key} = {names}\n" for key, names in dependencies.items())
        self.recipe.write_text(f"{stack}[dependencies]\n{lists}")

    def create(self, **options):
        self.events.clear()
        defaults = {"prefix": self.prefix, "gpus": ["9.0"], "verify": False, "listener": self.events}
        return api.create(self.recipe, **defaults | options)

    def read_pins(self, platform="linux-64"):
        locked = read_lock(self.lock).platforms[platform]
        return {package.name: package.version for package in (*locked.conda, *locked.wheels)}


def hash_environment_files(prefix):
    """Each file's digest or link target, with the prefix's own name taken out. Records hold dates and URLs."""
    entries = {}
    for directory, directories, files in os.walk(prefix):
        directories[:] = [name for name in directories if name not in ("provision-meta", "__pycache__")]
        for name in (*files, *(name for name in directories if os.path.islink(f"{directory}/{name}"))):
            path = f"{directory}/{name}"
            if os.path.islink(path):
                content = os.readlink(path)
            elif directory.endswith(("conda-meta", ".dist-info")):
                content = "a record"
            else:
                with open(path, "rb") as file:
                    content = hashlib.md5(file.read().replace(os.fsencode(prefix), b"PREFIX")).hexdigest()
            entries[os.path.relpath(path, prefix)] = content
    return entries


def wait_until(predicate, timeout=90):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)
