"""The recipe's wheels that come from no index: pins them for a lock, and finds the locked files again."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement

from provision.compat.stack import Stack
from provision.lock.packages import LINKS, Wheel
from provision.pypi import links
from provision.pypi.indexes import Indexes
from provision.recipe.model import Recipe
from provision.resolve.checkouts import make_marker_environment
from provision.utils.errors import InputError, RefusedError, ResourceError
from provision.utils.events import Listener


class LinkedWheels:
    """The wheel URLs and files under `pypi`, and the wheels of `find-links`."""

    def __init__(self, recipe: Recipe, stack: Stack, listener: Listener, *, offline: bool = False) -> None:
        self._spec, self._directory = recipe.get_platform_spec(stack.platform or ""), recipe.path.parent
        self._stack, self._listener, self._offline = stack, listener, offline
        self._indexes = Indexes(self._spec.indexes)

    @cached_property
    def _requirements(self) -> list[Requirement]:
        markers = make_marker_environment(self._stack)
        return [item for item in map(Requirement, self._spec.pypi) if not item.marker or item.marker.evaluate(markers)]

    @cached_property
    def _direct_links(self) -> list[links.Link]:
        direct_links = []
        for requirement in self._requirements:
            if requirement.url:
                url = links.resolve_location(
                    requirement.url if "://" in requirement.url else unquote(requirement.url), self._directory
                )
                if not (link := links.parse_link(url, url)) or link.name != requirement.name:
                    raise InputError(f"the file of `{requirement.name}` is not named like its wheel", "check the name")
                direct_links.append(link)
        return direct_links

    @cached_property
    def _listed_links(self) -> list[links.Link]:
        urls = (links.resolve_location(location, self._directory) for location in self._spec.find_links)
        return [link for url in urls for link in links.list_links(url, self._indexes, offline=self._offline)]

    def pin_wheels(self, names: Iterable[str], previous: Sequence[Wheel]) -> dict[str, Wheel]:
        """Pin the recipe's wheel files, and each of `names` or of its requirements that `find-links` has a wheel of."""
        pinned = {}
        requested = {*names, *(item.name for item in self._requirements)}
        for name in sorted(requested & {link.name for link in (*self._direct_links, *self._listed_links)}):
            specifier = ",".join(
                str(item.specifier) for item in self._requirements if item.name == name and item.specifier
            )
            direct = [link for link in self._direct_links if link.name == name]
            candidates = direct or [link for link in self._listed_links if link.name == name]
            preferred = next((wheel.file for wheel in previous if wheel.name == name), None)
            if link := links.select_link(candidates, Requirement(name + specifier), self._stack, preferred):
                pinned[name] = links.pin_link(link, self._indexes, self._listener, previous, offline=self._offline)
            else:  # falling back to PyPI could install an unrelated project of the same name
                files = ", ".join(f"`{link.file}`" for link in candidates[-3:])
                torch = f", torch {self._stack.torch}" if self._stack.torch else ""
                message = (
                    f"no wheel of `{name}{specifier}` fits Python {self._stack.python}, CUDA {self._stack.cuda}{torch}"
                )
                raise RefusedError(
                    f"{message} on {self._stack.platform}; there is {files}", "use the stack that a file names"
                )
        return pinned

    def list_listed_names(self) -> set[str]:
        return {link.name for link in self._listed_links}

    def find_link(self, wheel: Wheel) -> links.Link:
        link = next((link for link in self._direct_links if link.file == wheel.file), None)
        if not (link := link or next((link for link in self._listed_links if link.file == wheel.file), None)):
            hint = f"run `provision lock --upgrade-package {wheel.name}`"
            raise ResourceError(f"`find-links` no longer lists `{wheel.file}`", hint)
        return link

    def fetch_files(self, wheels: Iterable[Wheel]) -> dict[str, Path]:
        """The cached files of those of `wheels` that come from no index, by file name."""
        return {
            wheel.file: links.find_cached_file(wheel)
            or links.fetch_link(
                self.find_link(wheel), wheel.sha256, self._indexes, self._listener, offline=self._offline
            )
            for wheel in wheels
            if wheel.index == LINKS
        }
