"""Translates pip entries to recipe keys."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from msgspec.structs import replace
from packaging.markers import InvalidMarker, Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.utils import canonicalize_name

from provision.compat.binary_packages import find_wheel_target
from provision.compat.properties import TORCH_FAMILY
from provision.importers.draft import RecipeDraft
from provision.importers.indexes import sanitize_url
from provision.importers.manifest import PipEntry
from provision.importers.names import get_distribution_name, is_compiled, load_name_rules
from provision.importers.pip_files import is_project
from provision.importers.stack import Pin, Pins, convert_specifier, extract_cuda_version
from provision.pypi.project import read_project
from provision.utils.errors import InputError
from provision.utils.platforms import PLATFORMS, is_windows
from provision.utils.versions import is_range

_BUILT = "to `[extensions]`, to be built against this stack"


def translate_pip(entries: list[PipEntry], platform: str, pins: Pins, draft: RecipeDraft) -> list[PipEntry]:
    """Returns the entries that went to `pypi`."""
    for entry in entries:
        if entry.name == "python":
            pins.python.append(Pin(convert_specifier(entry.specifier or "", 2) or "*", entry.text))
    python = next((pin.constraint for pin in pins.python if not is_range(pin.constraint)), None)
    entries = [
        entry
        for entry in entries
        if not any(_matches_marker(replace(entry, marker=marker), platform, python) for marker in entry.unless_markers)
    ]
    has_torch = bool(pins.torch) or any(entry.name in TORCH_FAMILY for entry in entries)
    wheels = []
    for entry in _merge_constraints([entry for entry in entries if entry.name != "python"], draft):
        _collect_wheel_name_pins(entry, pins)
        if wheel := _format_wheel_file(entry, draft):
            draft.add_dependency("pypi", wheel)
            continue
        if not (entry := _replace_archive_with_name(entry, draft)).name and not (entry.url or entry.path):
            continue
        name = entry.name or ""
        is_source = entry.url or entry.path or is_compiled(name)
        if (is_source or name in TORCH_FAMILY) and not _matches_marker(entry, platform, python):
            draft.add_note("dropped", entry.text, "its marker does not hold for this platform and Python")
        elif name in TORCH_FAMILY:
            _translate_torch_family(entry, pins, draft)
        elif is_source:
            _translate_extension(entry, pins, draft)
        elif has_torch and re.fullmatch(load_name_rules().torch_wheels, name) and "==" in entry.specifier:
            if name.startswith("nvidia-cuda-runtime"):
                pins.torch_cuda.append(Pin(convert_specifier(entry.specifier, 2) or "*", entry.text, 2))
            else:
                draft.add_note("dropped", entry.text, "torch brings the version that it was built with")
        elif not entry.marker and not is_windows(platform) and re.fullmatch(load_name_rules().foreign, name):
            draft.add_note("dropped", entry.text, "it exists only on another system")
        elif name in ("pkg-resources", "mkl-fft", "mkl-random", "mkl-service") and not entry.index:
            draft.add_note("dropped", entry.text, "`pip freeze` lists it, but it came with the Python that was used")
        else:
            wheels.append(entry)
            _translate_wheel(entry, pins, draft)
    return wheels


def _collect_wheel_name_pins(entry: PipEntry, pins: Pins) -> None:
    """Read the stack from a local version such as `+cu12torch2.8`, `+cu.12.8.torch.2.9` or `+pt24cu121`."""
    text = unquote(entry.url or str(entry.path or entry.specifier))
    if entry.name in TORCH_FAMILY:
        return
    if (target := find_wheel_target(text)).torch:
        pins.torch_of_pages.append(Pin(target.torch or "", entry.text, 2))
        pins.needs_torch = pins.needs_torch or entry.text
        if target.cuda and "." in target.cuda:
            pins.torch_cuda.append(Pin(target.cuda, entry.text, 2))
    if python := re.search(r"-cp3(\d+)-cp3\d+m?-[\w.]+\.whl", text):
        pins.python.append(Pin(f"3.{python[1]}", entry.text, 2))


def _format_wheel_file(entry: PipEntry, draft: RecipeDraft) -> str | None:
    """The `pypi` entry of a wheel's URL or path, unless `[stack]` or `[extensions]` replaces that project."""
    location = entry.url or (Path(os.path.relpath(entry.path)).as_posix() if entry.path and entry.path.exists() else "")
    wheel = re.search(r"(?:^|/)(\w+)-[^/]+\.whl([?#]|$)", location)
    if (
        not wheel
        or (name := canonicalize_name(wheel[1])) in (*TORCH_FAMILY, *load_name_rules().prebuilt)
        or is_compiled(name)
    ):
        return None
    extras = f"[{','.join(entry.extras)}]" if entry.extras else ""
    return f"{name}{extras} @ {sanitize_url(location, entry.text, draft)}" + (
        f" ; {entry.marker}" if entry.marker else ""
    )


def _merge_constraints(entries: list[PipEntry], draft: RecipeDraft) -> Iterable[PipEntry]:
    """A recipe has no constraints, so each is merged into the requirement of its name."""
    required = {entry.name for entry in entries if not entry.constraint}
    constraints: dict[str | None, list[str]] = {}
    for entry in entries:
        if entry.constraint and entry.name in required and not entry.marker:
            constraints.setdefault(entry.name, []).append(entry.specifier)
            draft.add_note("changed", entry.text, "a constraint, merged into the requirement of that name")
        elif entry.constraint:
            draft.add_note("dropped", entry.text, "a constraint that applies to no listed package as it stands")
    for entry in entries:
        if not entry.constraint:
            yield replace(entry, specifier=",".join(filter(None, (entry.specifier, *constraints.get(entry.name, ())))))


def _replace_archive_with_name(entry: PipEntry, draft: RecipeDraft) -> PipEntry:
    """A recipe cannot name an archive as a source. The returned entry is empty if the name is unknown."""
    location = unquote(urlsplit(entry.url).path) if entry.url else entry.path.name if entry.path else ""
    if wheel := re.search(r"([^/-]+)-([0-9][^/-]*)(-[^/-]+){3,4}\.whl$", location):
        name = canonicalize_name(wheel[1])
        if name in (*TORCH_FAMILY, *load_name_rules().prebuilt) or is_compiled(name):
            index = entry.url if name in TORCH_FAMILY else None
            return replace(entry, name=name, specifier=f"=={wheel[2]}", url=None, path=None, index=index)
    elif entry.path and entry.name and entry.path.is_absolute() and not entry.path.exists() and "file:" in entry.text:
        draft.add_note(
            "changed", entry.text, "taken from PyPI: that path is where the exporting machine's copy was built"
        )
        return replace(entry, path=None)
    elif archive := re.fullmatch(r"(.+?)/archive/(?:refs/\w+/)?(.+?)\.(?:zip|tar\.gz)(#.*)?", entry.url or ""):
        return replace(entry, url=f"git+{archive[1]}@{archive[2]}{archive[3] or ''}")
    elif re.match(r"git[+@:]", entry.url or "git+") and not re.search(r"\.(zip|gz|tgz|bz2)$", location):
        return entry
    detail = "left out: a recipe takes a wheel, or a source by version, git URL or directory"
    draft.add_note("check", entry.text, detail)
    return PipEntry(text=entry.text)


def _matches_marker(entry: PipEntry, platform: str, python: str | None) -> bool:
    system = ("nt", "win32", "Windows", "AMD64") if is_windows(platform) else ("posix", "linux", "Linux")
    keys = ("os_name", "sys_platform", "platform_system", "platform_machine")
    environment = dict(zip(keys, (*system, PLATFORMS[platform].machine), strict=False))
    environment |= {"python_version": python or "3.12", "python_full_version": f"{python or '3.12'}.0"}
    try:
        return not entry.marker or Marker(entry.marker).evaluate(environment)
    except (InvalidMarker, UndefinedComparison, UndefinedEnvironmentName):
        raise InputError(f"`{entry.text}` has a marker that is not valid: `{entry.marker}`", "fix it") from None


def _translate_torch_family(entry: PipEntry, pins: Pins, draft: RecipeDraft) -> None:
    pin = Pin(convert_specifier(entry.specifier) or "*", entry.text)
    local = entry.specifier.partition("+")[2]
    if cuda := extract_cuda_version(local) or extract_cuda_version(entry.index or ""):
        pins.torch_cuda.append(Pin(cuda, entry.text, 0 if entry.name == "torch" else 1))
    elif local or entry.url or entry.path:
        draft.add_note("changed", entry.text, "a released CUDA build replaces it")
    if re.search(r"[0-9]\.?(a|b|rc|dev)[0-9]", entry.specifier.partition("+")[0]):
        draft.add_note("changed", entry.text, "the release replaces the pre-release")
    if entry.name == "torch":
        pins.torch.append(pin)
    elif entry.name:
        pins.family[entry.name] = pin
        draft.add_dependency("pypi", entry.name)
        if entry.text != entry.name:
            draft.add_note("changed", entry.text, "under `pypi` with no version: the one that goes with torch is taken")


def _translate_wheel(entry: PipEntry, pins: Pins, draft: RecipeDraft) -> None:
    specifier = entry.specifier
    if "+" in specifier and not entry.index:
        specifier = re.sub(r"\+[\w.]+", "", specifier)
        draft.add_note("changed", entry.text, "without its `+` suffix, which PyPI's versions do not have")
    if entry.name in load_name_rules().needs_torch.values() and entry.name != "transformers":
        pins.needs_torch = pins.needs_torch or entry.text
    extras = f"[{','.join(entry.extras)}]" if entry.extras else ""
    draft.add_dependency("pypi", f"{entry.name}{extras}{specifier}" + (f"; {entry.marker}" if entry.marker else ""))


def _translate_extension(entry: PipEntry, pins: Pins, draft: RecipeDraft) -> None:
    if entry.path:
        name, source = _make_path_source(entry, entry.path, pins, draft)
    elif entry.url:
        name, source = _make_git_source(entry, entry.url, draft)
    else:
        name, source = entry.name or "", _make_release_source(entry, draft)
    if not (name := re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")) or not source:
        draft.add_note("check", entry.text, "left out: add it under `[extensions]` with its name and its git URL")
        return
    if is_compiled(name):
        pins.needs_torch = pins.needs_torch or entry.text
    if entry.extras:
        draft.add_note("check", entry.text, "its extras are left out: name what they need under `pypi`")
    earlier = draft.extensions.setdefault(name, source)
    if earlier is source:
        draft.add_note("moved", entry.text, _BUILT)
    elif "version" in earlier and "version" not in source:
        draft.extensions[name] = source
        draft.add_note("moved", entry.text, f"{_BUILT}, in place of the release of `{name}`")
    elif earlier != source:
        draft.add_note("dropped", entry.text, f"`{name}` is listed already, with another source")


def _make_path_source(entry: PipEntry, directory: Path, pins: Pins, draft: RecipeDraft) -> tuple[str, dict[str, Any]]:
    name = entry.name
    if is_project(directory):
        with suppress(InputError):  # `lock` reports the error
            project = read_project(directory)
            name = project.name or name
            if project.imports_torch and re.search(
                r"CUDAExtension|CppExtension|cpp_extension", _read_setup_script(directory)
            ):
                pins.needs_torch = pins.needs_torch or entry.text
    else:
        advice = "run `git submodule update --init --recursive`" if directory.is_dir() else "check the path"
        draft.add_note("check", entry.text, f"its directory holds no project yet: {advice}")
    source = {"path": Path(os.path.relpath(directory)).as_posix()} | ({"editable": True} if entry.editable else {})
    return name or get_distribution_name(canonicalize_name(directory.resolve().name)), source


def _read_setup_script(directory: Path) -> str:
    return (directory / "setup.py").read_text("utf-8", "replace")


def _make_git_source(entry: PipEntry, url: str, draft: RecipeDraft) -> tuple[str, dict[str, Any]]:
    url, _, fragment = url.removeprefix("git+").partition("#")
    host, path = re.findall(r"^(\w+://[^/]*|[^:]*:)(.*)", url)[0]
    path, _, revision = path.partition("@")
    host = sanitize_url(host, entry.text, draft)
    if host.startswith("git://github.com"):  # GitHub has turned that protocol off
        host = host.replace("git:", "https:", 1)
        draft.add_note("changed", entry.text, "fetched by https")
    if entry.editable:
        draft.add_note("changed", entry.text, "not editable: for that, clone it and give its `path`")
    subdirectory = parse_qs(fragment).get("subdirectory", [""])[0]
    source = {"git": host + path.rstrip("/"), "rev": unquote(revision), "subdirectory": subdirectory}
    repository = canonicalize_name(PurePosixPath(path).name.removesuffix(".git"))
    name = entry.name or get_distribution_name(repository)
    return name, {key: value for key, value in source.items() if value}


def _make_release_source(entry: PipEntry, draft: RecipeDraft) -> dict[str, Any]:
    specifier = re.sub(r"\+[\w.]+", "", entry.specifier)
    exact = re.search(r"===?([0-9][\w.]*?)(\.\*)?(,|$)", specifier)
    if not (repository := load_name_rules().repository.get(entry.name or "")):
        return {"version": format_extension_version(specifier)}
    if not repository.git:
        return {}
    tag = repository.tags.get(exact[1], repository.tag.format(exact[1])) if exact and repository.tag else None
    where = f"at `{tag}`" if tag else "at its default branch"
    draft.add_note("changed", entry.text, f"PyPI has no sdist of it, so it comes from {repository.git} {where}")
    source = {"git": repository.git, "rev": tag, "subdirectory": repository.subdirectory}
    return {key: value for key, value in source.items() if value}


def format_extension_version(specifier: str) -> str:
    """A PEP 440 specifier as `[extensions]` writes a version."""
    exact = re.search(r"==([0-9][0-9.]*(a|b|rc|\.post|\.dev)[0-9]+)(,|$)", specifier)
    return (
        exact[1] if exact else convert_specifier(specifier, 4 if re.search(r"==([0-9]+\.){3}", specifier) else 3) or "*"
    )
