"""What particular projects need in order to build, read from `data/projects.toml`."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from packaging.utils import canonicalize_name

from provision.utils.versions import is_version_in_range, matches_constraint

NEWEST_VERSION = "9999"
CompileMode = Literal["ahead", "first-use", "nothing"]


class ProjectRules(msgspec.Struct, frozen=True, kw_only=True, rename="kebab", forbid_unknown_fields=True):
    """The keys are explained in the data file. The defaults suit a project that is not in it."""

    build_requires: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    conda: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    nvcc_flags: tuple[str, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    memory_gib: float = 3
    compiles: CompileMode | None = None
    import_needs_gpu: bool = False


class ProjectEntry(ProjectRules, frozen=True, kw_only=True):
    names: tuple[str, ...]
    source: str
    versions: str = "*"
    cuda: str | None = None


@cache
def load_project_entries() -> tuple[ProjectEntry, ...]:
    document = tomllib.loads((Path(__file__).parent / "data" / "projects.toml").read_text(encoding="utf-8"))
    return msgspec.convert(document["project"], tuple[ProjectEntry, ...])


def get_project_rules(name: str, version: str | None = None, cuda: str | None = None) -> ProjectRules:
    """The merged rules for one release. An unknown version is treated as the newest."""
    defaults = msgspec.structs.asdict(ProjectRules())
    known: dict[str, Any] = dict(defaults)
    for entry in load_project_entries():
        if canonicalize_name(name) not in entry.names or not matches_constraint(
            version or NEWEST_VERSION, entry.versions
        ):
            continue
        if entry.cuda and not (cuda and is_version_in_range(cuda, entry.cuda)):
            continue
        for field, default in defaults.items():
            value = getattr(entry, field)
            if isinstance(value, tuple):
                known[field] += value
            elif isinstance(value, dict):
                known[field] = known[field] | value
            elif value != default:
                known[field] = value
    return ProjectRules(**known)
