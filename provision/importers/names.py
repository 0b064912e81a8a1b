"""The meaning of package names in imported files, read from `names.toml`."""

import tomllib
from functools import cache
from pathlib import Path

import msgspec

from provision.compat import projects


class Repository(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    git: str | None = None
    tag: str | None = None
    tags: dict[str, str] = {}
    subdirectory: str | None = None


class NameRules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    toolkit_release: tuple[str, ...]
    full_toolkit: str
    toolkit_parts: str
    torch_parts: str
    compilers: str
    compiler_parts: str
    torch_wheels: str
    run_time: str
    foreign: str
    replaced_channels: str
    compiled: tuple[str, ...]
    prebuilt: tuple[str, ...]
    unlisted_imports: dict[str, str]
    needs_torch: dict[str, str]
    repository: dict[str, Repository]
    index: dict[str, str]


@cache
def load_name_rules() -> NameRules:
    return msgspec.convert(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")), NameRules)


def get_distribution_name(name: str) -> str:
    """`tiny-cuda-nn` is the repository of `tinycudann`."""
    return next((entry.names[0] for entry in projects.load_project_entries() if name in entry.names), name)


def is_compiled(name: str) -> bool:
    """Whether a wheel from an index would have been built against some other torch."""
    known = any(entry.names[0] == name for entry in projects.load_project_entries())
    return (known or name in load_name_rules().compiled) and name not in load_name_rules().prebuilt
