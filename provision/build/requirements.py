"""Compares an extension's requirements with the installed packages."""

from collections.abc import Iterable, Iterator
from importlib.metadata import PathDistribution

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from provision.build.cache import compute_wheel_key
from provision.build.installed import ExtensionRegistry
from provision.environment import records
from provision.lock.extension import LockedExtension
from provision.resolve.extensions import get_dependency_names


class InstalledPackages:
    def __init__(self, extensions: ExtensionRegistry) -> None:
        self._extensions = extensions.installed
        self._from_conda = {package.name for package in extensions.environment.locked.conda}
        self._infos = {
            name: distribution[0]
            for name, distribution in records.find_distributions(extensions.environment.site_packages).items()
        }

    def get_version(self, name: str) -> str | None:
        return self._infos[name].stem.rpartition("-")[2] if name in self._infos else None

    def get_build_requirements(self, extension: LockedExtension) -> dict[str, str]:
        """The installed version of each. setuptools counts even where it is not declared."""
        names = {"setuptools", *(Requirement(line).name for line in extension.build_requires)}
        return {name: self.get_version(name) or "" for name in names}

    def get_dependency_keys(self, extension: LockedExtension) -> dict[str, str]:
        """The keys of the extensions that can change its binaries. One that it only imports, in Python, cannot."""
        at_build = self.get_build_requirements(extension)
        others = {
            name: installed_extension.built
            for name, installed_extension in self._extensions.items()
            if name in get_dependency_names(extension)
        }
        return {
            name: compute_wheel_key(built.parts) for name, built in others.items() if built.compiled or name in at_build
        }

    def find_unmet(self, lines: Iterable[str]) -> Iterator[str]:
        for needed in map(Requirement, lines):
            if needed.name in self._from_conda:
                continue
            if not (number := self.get_version(needed.name)) or not needed.specifier.contains(number, prereleases=True):
                yield str(needed)

    def get_transitive_requirements(self, names: Iterable[str]) -> set[str]:
        closure, waiting = set(names), list(names)
        while waiting:
            info = self._infos.get(waiting.pop())
            for line in (PathDistribution(info).requires or ()) if info and (info / "METADATA").is_file() else ():
                if "extra ==" not in line and (name := _parse_requirement_name(line)) not in closure:
                    closure.add(name)
                    waiting.append(name)
        return closure


def _parse_requirement_name(line: str) -> str:
    try:
        return canonicalize_name(Requirement(line).name)
    except InvalidRequirement:  # old wheels contain invalid requirements, which uv tolerates
        return line
