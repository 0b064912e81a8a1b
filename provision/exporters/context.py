"""What is exported, and the URLs that other tools need for it."""

import graphlib
import re
from collections.abc import Iterator
from functools import cached_property

from provision.conda.channels import Channels
from provision.conda.config import load_conda_settings
from provision.conda.solve import CondaRequest, CondaSolver
from provision.fetch.archives import fetch_archives, hash_archive
from provision.lock.model import Lock
from provision.lock.packages import LINKS, CondaPackage, Wheel
from provision.pypi.indexes import Indexes
from provision.pypi.urls import find_wheel_urls
from provision.pypi.uv import get_target_arguments
from provision.recipe.credentials import strip_credentials
from provision.recipe.model import Recipe
from provision.resolve.linked_wheels import LinkedWheels
from provision.utils.errors import RefusedError
from provision.utils.events import Listener, report_step
from provision.utils.platforms import is_windows
from provision.utils.versions import get_release_series


class ExportContext:
    """`gpus` are those of `--gpu`, if any."""

    def __init__(
        self, recipe: Recipe, lock: Lock, platforms: tuple[str, ...], gpus: tuple[str, ...], listener: Listener
    ) -> None:
        self.recipe, self.lock, self.platforms, self.gpus = recipe, lock, platforms, gpus
        self._listener = listener

    @cached_property
    def channels(self) -> Channels:
        return Channels()

    @cached_property
    def _solver(self) -> CondaSolver:
        return CondaSolver()

    def get_conda_url(self, package: CondaPackage) -> str:
        return strip_credentials(self.channels.get_file_url(package))

    def get_md5(self, package: CondaPackage) -> str:
        """conda and conda-lock identify files by md5, which a channel index may omit."""
        return package.md5 or hash_archive(
            fetch_archives([package], (), Indexes({}), self._listener)[package.file], "md5"
        )

    def list_wheels(self, platform: str) -> list[tuple[Wheel, str]]:
        """Return each wheel with its URL."""
        locked = self.lock.platforms[platform]
        target = get_target_arguments(platform, locked.stack.python or "", locked.glibc)
        with report_step(self._listener, f"Finding the wheels for {platform}"):
            indexed = [wheel for wheel in locked.wheels if wheel.index != LINKS]
            urls = find_wheel_urls(indexed, target, Indexes(self.recipe.get_platform_spec(platform).indexes))
            linked_wheels = LinkedWheels(self.recipe, locked.stack, self._listener)
            urls |= {wheel.file: linked_wheels.find_link(wheel).url for wheel in locked.wheels if wheel.index == LINKS}
        return [(wheel, strip_credentials(urls[wheel.file])) for wheel in locked.wheels]

    def list_conda_packages(self, platform: str) -> list[CondaPackage]:
        """The locked ones and what other installers need besides, each after those that it depends on.

        They run the pip of the environment, or else whichever is on the PATH. And without our activation, nvcc finds
        the environment's compiler only under the plain name `gcc`, which the package `gxx` adds.
        """
        locked = self.lock.platforms[platform]
        have = {package.name: package for package in locked.conda}
        gcc = have.get(f"gxx_impl_{platform}")
        request = CondaRequest(
            platform=platform,
            channels=tuple(dict.fromkeys(["conda-forge", *(package.channel for package in locked.conda)])),
            specs=("conda-forge::pip", f"python =={have['python'].version}"),
            optional=(f"conda-forge::gxx =={gcc.version}",) if gcc else (),
            constraints=tuple(f"{package.name} =={package.version}" for package in locked.conda),
            glibc=None if is_windows(platform) else locked.glibc,
            cuda=get_release_series(locked.stack.cuda or ""),
            keep=locked.conda,
        )
        try:
            with report_step(self._listener, f"Adding conda's pip for {platform}"):
                everything = {package.name: package for package in self._solver.solve(request)} | have
        except RefusedError as error:
            raise RefusedError(f"cannot add conda's pip to the lock: {error.message}", "run `provision lock`") from None
        return [everything[name] for name in _sort_topologically(everything)]

    def list_conda_omissions(self) -> Iterator[str]:
        yield "activation: set `CUDA_HOME` to the prefix, and `TORCH_CUDA_ARCH_LIST` to your GPUs"
        if any(
            wheel.name.startswith("nvidia-") for name in self.platforms for wheel in self.lock.platforms[name].wheels
        ):
            yield "the toolkit view: add `site-packages/nvidia/*/include` to `CPATH` for the headers in torch's wheels"

    def list_common_omissions(self) -> Iterator[str]:
        urls: list[str | None] = []
        for platform in self.platforms:
            locked, indexes = self.lock.platforms[platform], Indexes(self.recipe.get_platform_spec(platform).indexes)
            urls += map(load_conda_settings().get_base_url, {package.channel for package in locked.conda})
            urls += map(indexes.get_url, {wheel.index for wheel in locked.wheels} - {LINKS})
        if any(url and strip_credentials(url) != url for url in urls):
            yield "the credentials of your mirrors: give them to the installer, for example in `.netrc`"
        for name in sorted({name for url in urls for name in re.findall(r"\$\{\w+\}", strip_credentials(url or ""))}):
            yield f"the value of `{name}` in its URLs: substitute it before installing, for example with `envsubst`"
        if names := sorted(
            {extension.name for name in self.platforms for extension in self.lock.extensions.get(name, ())}
        ):
            yield f"the extensions {', '.join(names)}: build them with `pip install --no-build-isolation`"


def parse_dependencies(package: CondaPackage) -> dict[str, str]:
    """Each name with its constraint, without virtual packages."""
    split = (re.findall(r"([\w.-]+)\s*(.*)", spec)[0] for spec in package.depends)
    return {name: constraint for name, constraint in split if not name.startswith("__")}


def _sort_topologically(packages: dict[str, CondaPackage]) -> list[str]:
    graph = {
        name: sorted(parse_dependencies(group).keys() & packages.keys()) for name, group in sorted(packages.items())
    }
    if "pip" in graph["python"]:  # some channels' records say so, but pip cannot be linked before Python
        graph["python"].remove("pip")
    while True:
        try:
            return list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            needed, needing = error.args[1][:2]
            graph[needing].remove(needed)
