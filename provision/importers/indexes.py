"""Translates index and find-links URLs to recipe keys."""

import re
from urllib.parse import unquote, urlsplit

from provision.compat.properties import TORCH_FAMILY
from provision.importers.draft import RecipeDraft
from provision.importers.manifest import IndexOption, PipEntry
from provision.importers.names import load_name_rules
from provision.importers.stack import Pin, Pins, extract_cuda_version
from provision.recipe.credentials import strip_credentials

_TORCH_INDEX = r"download\.pytorch\.org|/pytorch-wheels\b|/whl/(nightly/)?(cu[0-9]+|cpu)/?$"
_PREBUILT_PAGES = r"/whl/torch-|/mmcv/dist/|nvidia-kaolin|/(detectron2|pytorch3d/packaging)/wheels/"
_PUBLIC_MIRROR = r"pypi\.(\w+\.)?org|.*\b(edu\.cn|aliyun\.com|douban\w*\.com|tencent\.com|huaweicloud\.com)"


def translate_indexes(options: list[IndexOption], wheels: list[PipEntry], pins: Pins, draft: RecipeDraft) -> bool:
    """Assign `wheels` to their indexes. Return whether all of them come from PyPI."""
    untied = {entry.name or "" for entry in wheels}
    all_known = True

    def assign_index(packages: set[str], url: str, entry: str) -> None:
        name = (
            re.sub(r"[^a-z0-9]+", "-", re.sub(r"^((www|pypi|pytorch)\b.?)+", "", _get_host(url))).strip("-") or "local"
        )
        url, indexes = sanitize_url(url, entry, draft), draft.dependencies.setdefault("indexes", {})
        while indexes.setdefault(name, {"url": url, "packages": []})["url"] != url:
            name += "-2"
        indexes[name]["packages"] += sorted(packages)
        untied.difference_update(packages)
        draft.add_note("moved", entry, "to `indexes`, with the packages that come from it and from nowhere else")

    for entry in wheels:
        if entry.index and entry.name in untied and entry.name not in TORCH_FAMILY:
            assign_index({entry.name}, entry.index, entry.text)
    # The last `--index-url` is the one that pip uses, and it gets what no other index is known to hold.
    for option in sorted(dict.fromkeys(reversed(options)), key=lambda option: option.option == "--index-url"):
        url = unquote(option.url)
        known_packages = {
            name for name in untied if re.fullmatch(load_name_rules().index.get(_get_host(url), ""), name)
        }
        if re.search(f"{_TORCH_INDEX}|{_PREBUILT_PAGES}", url):
            _translate_torch_index(option, url, pins, draft)
        elif option.option == "--find-links" and untied:
            if extract_cuda_version(url):
                _translate_torch_index(option, url, pins, draft)
            draft.add_dependency("find-links", sanitize_url(option.url, option.text, draft))
            draft.add_note("moved", option.text, "to `find-links`")
        elif re.fullmatch(_PUBLIC_MIRROR, _get_host(url)):
            draft.add_note("dropped", option.text, "PyPI, or a mirror of it: your pip or uv settings choose that")
        elif known_packages:
            assign_index(known_packages, option.url, option.text)
        elif option.option == "--index-url" and untied and re.fullmatch(r"(https?|file)://\S+", option.url):
            assign_index(set(untied), option.url, option.text)
        elif untied:
            all_known = False
            detail = "left out: before you lock, list the packages that come from it under `indexes`"
            draft.add_note("check", option.text, f"{detail}, or they are looked for on PyPI")
        else:
            draft.add_note("dropped", option.text, "no listed wheel can come from it")
    has_wheel_files = any(" @ " in entry for entry in draft.dependencies.get("pypi", ()))
    return all_known and not has_wheel_files and not draft.dependencies.keys() & {"indexes", "find-links"}


def sanitize_url(url: str, entry: str, draft: RecipeDraft) -> str:
    if (cleaned := strip_credentials(url)) != url:
        draft.add_note("check", entry, "its credential is left out of the recipe: put it in `.netrc`")
    return cleaned


def _translate_torch_index(option: IndexOption, url: str, pins: Pins, draft: RecipeDraft) -> None:
    if cuda := extract_cuda_version(url):
        pins.torch_cuda.append(Pin(cuda, option.text, 1 if option.option == "--index-url" else 2))
    else:
        draft.add_note("dropped", option.text, "`[stack]` decides where torch comes from")
    if torch := re.search(r"/torch-?([0-9]+\.[0-9]+)", url):
        pins.torch_of_pages.append(Pin(torch[1], option.text))


def _get_host(url: str) -> str:
    return (urlsplit(url).hostname or "") if "://" in url else ""
