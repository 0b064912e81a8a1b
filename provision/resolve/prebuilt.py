"""`prebuilt = true`: finds the maker's own wheel for a stack, by `compat/data/publishers.toml`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice

from msgspec.structs import replace
from packaging.requirements import Requirement

from provision.compat import properties, rules
from provision.compat.stack import Stack
from provision.lock.packages import Wheel
from provision.pypi import links, sdist
from provision.pypi.download import NotFoundError, check_url_exists
from provision.pypi.indexes import Indexes
from provision.utils.errors import RefusedError
from provision.utils.platforms import PLATFORMS, is_windows
from provision.utils.versions import get_major_version, get_release_series, is_version_in_range, parse_version

MIRROR_VARIABLE = "PROVISION_WHEEL_MIRROR"
_MAX_VERSIONS = 4  # each is a request
_MAX_OTHER_STACKS = 12


class Publisher(rules.Rule, frozen=True, kw_only=True):
    packages: tuple[str, ...]
    pages: tuple[str, ...] = ()
    file: str | None = None
    source: str


@cache
def find_publisher(name: str) -> Publisher | None:
    publishers = rules.load_rule_file("publishers", dict[str, tuple[Publisher, ...]])["publisher"]
    return next((publisher for publisher in publishers if name in publisher.packages), None)


class PrebuiltFinder:
    """Looks up the wheels of the distribution `name` that satisfy `specifier`."""

    def __init__(self, name: str, specifier: str, *, offline: bool = False) -> None:
        if not (publisher := find_publisher(name)):
            hint = "remove `prebuilt`; or list it under `pypi`, with the page of its wheels under `find-links`"
            raise RefusedError(f"provision knows no wheels of the makers of `{name}`", hint)
        self._publisher, self._requirement, self._offline = publisher, Requirement(name + specifier), offline
        self._indexes = Indexes({})
        self._versions: list[str] | None = None

    def find_link(self, stack: Stack, preferred: Wheel | None = None) -> links.Link | None:
        if not stack.torch:
            return None
        if template := self._publisher.file:
            pinned = [parse_version(preferred.version).public] if preferred else []
            for version in self._list_versions(stack, list(self._requirement.specifier.filter(pinned, True))):
                url = self._format_url(template, stack, version)
                if check_url_exists(url, self._indexes, offline=self._offline):
                    return links.parse_link(url, url)
        for page in self._publisher.pages:
            with suppress(NotFoundError):
                listed = links.list_links(self._format_url(page, stack), self._indexes, offline=self._offline)
                if link := links.select_link(listed, self._requirement, stack, preferred.file if preferred else None):
                    return link
        return None

    def require_link(self, stack: Stack, preferred: Wheel | None = None) -> links.Link:
        if link := self.find_link(stack, preferred):
            return link
        hint = "remove `prebuilt` to build it from source"
        other_stacks = islice(_generate_nearby_stacks(stack), _MAX_OTHER_STACKS)
        if other := next((other for other in other_stacks if self.find_link(other)), None):
            torch = f"{other.torch}+{other.torch_variant}"
            keys = f'`torch = "{torch}"`, `cuda = "{other.cuda}"` and `python = "{other.python}"`'
            hint = f"set {keys}, or {hint}"
        torch = f"torch {stack.torch}+{stack.torch_variant}" if stack.torch else "a stack without torch"
        raise RefusedError(f"`{self._requirement}` has no prebuilt wheel for {torch} and Python {stack.python}", hint)

    def _list_versions(self, stack: Stack, preferred: list[str]) -> Iterator[str]:
        """Release files have no listing, so their versions are those of the sdists on PyPI."""
        yield from preferred
        if self._versions is None:
            self._versions, specifier = [], str(self._requirement.specifier)
            with suppress(sdist.NoSdistError):
                while len(self._versions) < _MAX_VERSIONS:
                    bounds = ",".join(filter(None, (specifier, *(f"!={version}" for version in self._versions))))
                    request = sdist.SdistRequest(
                        name=self._requirement.name,
                        specifier=bounds,
                        index=properties.PYPI,
                        python=stack.python or "",
                        offline=self._offline,
                    )
                    self._versions.append(sdist.query_index(request, self._indexes)[0])
        yield from self._versions

    def _format_url(self, template: str, stack: Stack, version: str = "") -> str:
        series, platform = get_release_series(stack.torch or ""), stack.platform or ""
        url = template.format(
            name=self._requirement.name,
            module=self._requirement.name.replace("-", "_"),
            version=version,
            torch=stack.torch,
            series=series,
            pt=series.replace(".", ""),
            variant=stack.torch_variant,
            major=get_major_version(stack.torch_cuda or "0"),
            abi=str(bool(properties.get_cxx11_abi(stack))).upper(),
            python=f"cp{get_release_series(stack.python or '').replace('.', '')}",
            platform="win_amd64" if is_windows(platform) else f"linux_{PLATFORMS[platform].machine}",
        ).replace("+", "%2B")
        mirror = os.environ.get(MIRROR_VARIABLE)
        return f"{mirror.rstrip('/')}/{url.removeprefix('https://')}" if mirror else url


def _generate_nearby_stacks(stack: Stack) -> Iterator[Stack]:
    """Other torch builds that work on the same machines, nearest release first."""
    from provision.compat.request import StackRequest
    from provision.compat.selection import select_stack
    from provision.recipe.model import StackSpec

    known = rules.load_torch_series()
    names = list(known)
    index = names.index(series) if (series := get_release_series(stack.torch or "0")) in known else len(names)
    for name in sorted(names, key=lambda name: (abs(names.index(name) - index), -names.index(name))):
        oldest, newest = known[name].python
        python = stack.python if is_version_in_range(stack.python or "0", f">={oldest},<{newest}.999") else newest
        for variant in reversed(known[name].variants.get(stack.platform or "", ())):
            spec = StackSpec(torch=name, torch_variant=variant, python=python)
            request = StackRequest(platform=stack.platform or "", stack=spec, gpus=stack.gpus, driver=stack.driver)
            other = select_stack(request, only_working=True)
            if other and replace(stack, torch=other.torch, torch_variant=variant) != stack:
                yield other
