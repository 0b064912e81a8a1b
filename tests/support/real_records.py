"""The nvidia channel and the PyTorch indexes, from their real records, with tiny archives."""

import csv
import json
from functools import cache
from pathlib import Path

from provision.compat import rules
from provision.compat.stack import Stack
from provision.utils.versions import parse_version
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_wheel

DATA = Path(__file__).parent.parent / "data"


@cache
def load_nvidia_archives():
    """Each archive, with its channel and whether its record was derived from another."""
    packages = []
    for line in (DATA / "nvidia-records.jsonl").read_text().splitlines():
        record = json.loads(line)
        channel, derived = record.pop("channel"), record.pop("derived", False)
        platform = "win-64" if "win-64" in record["subdir"] + record["name"] else "linux-64"
        flat = not any(spec.startswith("cuda-version") for spec in record.get("depends", ()))
        is_metapackage = record["name"] == "cuda-nvcc" and "depends" in record
        files = (
            None
            if is_metapackage
            else fake_stack.make_cuda_files(record["name"], record["version"], platform, flat=flat)
        )
        packages.append((channel, derived, make_conda_package(**record, files=files)))
    return packages


def add_nvidia_channel(mirror, *, derived=True):
    """Labels give only md5. The main label holds every file of the others as well."""
    for channel, is_derived, archive in load_nvidia_archives():
        if derived or not is_derived:
            mirror.add_conda(channel, archive, sha256=channel == "nvidia")
            mirror.add_conda("nvidia", archive)


@cache
def load_torch_wheels():
    with (DATA / "torch-wheels.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def add_torch_index(mirror, variant, other_host):
    """All that the variant's pages list for this Python, with hashes, metadata and links as they are there."""
    python = f"cp{fake_stack.PYTHON.replace('.', '')}"
    for row in load_torch_wheels():
        if row["variant"] in (variant, "-") and python in row["pythons"].split():
            tag, number = f"{python}-{python}-{row['platform']}", row["version"]
            if row["name"] == "torch":
                cuda = Stack(torch_variant=row["variant"]).torch_cuda
                built = fake_stack.make_torch_wheel(
                    number, cuda, tag, libraries=bool(cuda) and parse_version(number) >= parse_version("2.2")
                )
            else:
                built = make_wheel(
                    row["name"],
                    number,
                    requires=_get_torch_requirement(row["name"], parse_version(number).public),
                    tag=tag,
                )
            mirror.add_wheels(
                f"pytorch-{variant}",
                built,
                hashes=row["hash"] == "yes",
                metadata=row["metadata"] == "yes",
                host=other_host if row["host"] == "other" else None,
                uploaded=None,
            )
    mirror.add_wheels("pypi", *fake_stack.make_cuda_wheels(Stack(torch_variant=variant).torch_cuda))


def _get_torch_requirement(name, number):
    releases = (builds for known in rules.load_torch_series().values() for builds in known.releases.items())
    return [f"torch=={release}" for release, family in releases if family[name] == number][:1]
