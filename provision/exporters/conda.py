"""conda-lock's `conda-lock.yml`, version 1, and conda's own explicit list."""

from collections.abc import Iterator
from typing import Any

import yaml

from provision.exporters.context import ExportContext, parse_dependencies
from provision.recipe.credentials import strip_credentials
from provision.utils.files import compute_digest


def render_conda_lock(context: ExportContext) -> tuple[str, list[str]]:
    """Return the text and the omissions."""
    entries = [make_entry for platform in context.platforms for make_entry in _generate_entries(context, platform)]
    locked = {platform: context.lock.platforms[platform] for platform in context.platforms}
    channels = dict.fromkeys(package.channel for platform_lock in locked.values() for package in platform_lock.conda)
    document = {
        "version": 1,
        "metadata": {
            "content_hash": {platform: compute_digest(platform_lock) for platform, platform_lock in locked.items()},
            "channels": [
                {"url": strip_credentials(context.channels.get_url(name)), "used_env_vars": []} for name in channels
            ],
            "platforms": list(context.platforms),
            "sources": [context.recipe.path.name],
        },
        "package": sorted(
            entries, key=lambda make_entry: (make_entry["manager"], make_entry["name"], make_entry["platform"])
        ),
    }
    text = yaml.safe_dump(document, sort_keys=False, width=1000)
    return text, [*context.list_conda_omissions(), *context.list_common_omissions()]


def render_explicit(context: ExportContext) -> tuple[str, list[str]]:
    (platform,) = context.platforms
    lines = [f"# platform: {platform}", "@EXPLICIT"]
    lines += [
        f"{context.get_conda_url(package)}#{context.get_md5(package)}"
        for package in context.list_conda_packages(platform)
    ]
    wheels = f"the {len(context.lock.platforms[platform].wheels)} wheels: export `pylock` too, and install it after"
    return "\n".join([*lines, ""]), [wheels, *context.list_conda_omissions(), *context.list_common_omissions()]


def _generate_entries(context: ExportContext, platform: str) -> Iterator[dict[str, Any]]:
    def make_entry(
        name: str, version: str, manager: str, needs: dict[str, str], url: str, hashes: Any
    ) -> dict[str, Any]:
        head = {"name": name, "version": version, "manager": manager, "platform": platform}
        return head | {"dependencies": needs, "url": url, "hash": hashes, "category": "main", "optional": False}

    for package in context.list_conda_packages(platform):
        hashes = {"md5": context.get_md5(package)} | ({"sha256": package.sha256} if package.sha256 else {})
        yield make_entry(
            package.name, package.version, "conda", parse_dependencies(package), context.get_conda_url(package), hashes
        )
    for wheel, url in context.list_wheels(platform):
        yield make_entry(wheel.name, wheel.version, "pip", {}, url, {"sha256": wheel.sha256})
