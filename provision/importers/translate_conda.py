"""Translates conda entries and channels to recipe keys."""

import re
from urllib.parse import urlsplit

from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from provision.compat.packages import load_package_rules
from provision.importers.draft import RecipeDraft
from provision.importers.manifest import CondaEntry, ImportedManifest, PipEntry
from provision.importers.names import is_compiled, load_name_rules
from provision.importers.stack import Pin, Pins, convert_specifier, extract_cuda_version
from provision.recipe import values

# A file that pins this many run-time libraries was written by `conda env export`.
_DUMP_THRESHOLD = 5
_LABEL_RANK = 3


def translate_conda(manifest: ImportedManifest, pins: Pins, draft: RecipeDraft) -> list[PipEntry]:
    """Returns the entries that must come from PyPI or from source instead."""
    for listed in manifest.channels:
        if _translate_channel(listed, pins, draft) is None and "/label/cuda-" not in listed:
            draft.add_note("dropped", f"channel {listed}", "conda-forge, `[stack]` and PyPI replace it")
    run_time = [
        entry for entry in manifest.conda if entry.bounds and re.fullmatch(load_name_rules().run_time, entry.name)
    ]
    is_dump = len(run_time) >= _DUMP_THRESHOLD
    from_pip = {entry.name for entry in manifest.pip if not entry.constraint and not entry.marker}
    is_foreign = is_dump and any(re.fullmatch(load_name_rules().foreign, entry.name) for entry in manifest.conda)
    moved = []
    for entry in manifest.conda:
        channel = _translate_channel(entry.channel, pins, draft) if entry.channel else None
        name = canonicalize_name(entry.name)
        wheel = load_name_rules().needs_torch.get(name, name)
        if _translate_stack_entry(entry, is_dump, pins, draft):
            continue
        if wheel in from_pip:
            draft.add_note("dropped", entry.text, "pip installs it too, and pip's copy is the one that was used")
        elif name in ("pip", "wheel", "ninja") or (name == "setuptools" and is_dump):
            draft.add_note("dropped", entry.text, "every environment has it")
        elif name in load_name_rules().needs_torch or is_compiled(name):
            moved.append(PipEntry(text=entry.text, name=wheel, specifier=_convert_specifier(entry, draft)))
        elif is_dump and re.fullmatch(load_name_rules().run_time, entry.name):
            draft.add_note("dropped", entry.text, "a library that comes with whatever needs it")
        elif is_foreign:
            draft.add_note("changed", entry.text, "not pinned, since the file was exported on another system")
            _add_conda_dependency(replace(entry, bounds="", build=""), channel, is_dump, draft)
        else:
            _add_conda_dependency(entry, channel, is_dump, draft)
    return moved


def _translate_stack_entry(entry: CondaEntry, is_dump: bool, pins: Pins, draft: RecipeDraft) -> bool:
    name, known = entry.name, load_name_rules()

    def pin(parts: int, rank: int = 0) -> Pin:
        return Pin(convert_specifier(_convert_specifier(entry, draft), parts) or "*", entry.text, rank)

    library = next(
        (key for key, library in load_package_rules().library.items() if name in (library.conda, library.dev)), None
    )
    pins.full_toolkit |= bool(re.fullmatch(known.full_toolkit, name))
    if name == "python":
        pins.python.append(pin(2))
    elif name in ("pytorch", "pytorch-gpu", "pytorch-cpu", "torch"):
        pins.torch.append(pin(3))
        if cuda := extract_cuda_version(entry.build):
            pins.torch_cuda.append(Pin(cuda, entry.text, 1))
    elif name == "pytorch-cuda":
        pins.torch_cuda.append(pin(2, 1))
        pins.needs_torch = entry.text
    elif name in known.toolkit_release:
        pins.toolkit.append(pin(2, known.toolkit_release.index(name)))
    elif re.fullmatch(known.compilers, name):
        pins.compiler.append(pin(1))
    elif library and (not is_dump or not load_package_rules().library[library].in_toolkit):
        pins.libraries.append(library)
        draft.add_note("moved", entry.text, "to `cuda-libraries` under `[stack]`, in the version that fits the toolkit")
    elif library or re.fullmatch(f"{known.toolkit_parts}|{known.full_toolkit}", name):
        draft.add_note("dropped", entry.text, "`cuda` under `[stack]` brings the toolkit, all of one release")
    elif re.fullmatch(known.compiler_parts, name):
        draft.add_note("dropped", entry.text, "`compiler` under `[stack]` brings the compiler")
    elif re.fullmatch(known.torch_parts, name):
        draft.add_note("dropped", entry.text, "`torch` under `[stack]` brings a CUDA build of torch")
    else:
        return False
    return True


def _add_conda_dependency(entry: CondaEntry, channel: str | None, is_dump: bool, draft: RecipeDraft) -> None:
    bounds, build = entry.bounds, entry.build
    if is_dump and build and not re.match(r"(\w+_)?py", build):
        bounds = build = ""
        draft.add_note("changed", entry.text, "not pinned, since it must fit the libraries that conda-forge has")
    elif build and (is_dump or re.search(r"h[0-9a-f]{7}|^py[\w.]*$|^[0-9]+$", build)):
        build = ""
        draft.add_note("changed", entry.text, "kept without its build string, which holds for one channel and system")
    elif entry.channel and not channel and entry.channel != "conda-forge":
        draft.add_note("changed", entry.text, "taken from conda-forge")
    if re.search("torch|cuda|gpu", entry.name) or entry.name == "cupy":
        detail = "kept under `conda`; if it brings a torch or toolkit of its own, name its wheel under `pypi` instead"
        draft.add_note("check", entry.text, detail)
    name = f"{channel}::{entry.name}" if channel else entry.name
    draft.add_dependency("conda", " ".join(filter(None, (name, bounds, build))))


def _translate_channel(channel: str, pins: Pins, draft: RecipeDraft) -> str | None:
    """The channel's name, if the recipe needs it."""
    name = channel.strip("/")
    if by_url := "://" in channel:
        path = re.sub(r"/(noarch|(linux|win)-\w+)$", "", re.sub(r"/t/[^/]+", "", urlsplit(name).path))
        name = "".join(re.findall(r"(?:pkgs/)?[^/]+(?:/label/[^/]+)?$", path))
    if label := re.fullmatch(r"nvidia/label/cuda-([0-9]+\.[0-9]+)[0-9.]*", name):
        pins.toolkit.append(Pin(label[1], f"channel {channel}", _LABEL_RANK))
    if re.fullmatch(load_name_rules().replaced_channels, name):
        return None
    try:
        draft.add_dependency("channels", values.parse_channel(name))
    except values.InvalidValueError:
        draft.add_note("check", f"channel {channel}", "left out: give it a name under `custom_channels` in `.condarc`")
        return None
    if by_url:
        detail = f"kept as `{name}`: give its URL under `custom_channels` in `.condarc` before you lock"
        draft.add_note("check", f"channel {channel}", detail)
    return name


def _convert_specifier(entry: CondaEntry, draft: RecipeDraft) -> str:
    """conda's bounds as PEP 440 writes them."""
    clauses = [re.sub(r"^=?(?=[0-9])", "==", clause) for clause in entry.bounds.split(",") if clause.strip("=*")]
    tidied = ",".join(re.sub(r"^(==[0-9]+\.[0-9]+\.[0-9][\w.]*?)\.?\*$", r"\1", clause) for clause in clauses)
    try:
        return str(SpecifierSet(re.sub(r"([<>]=?[0-9.]*[0-9])\.?\*", r"\1", re.sub(r"(?<=[0-9])\*", ".*", tidied))))
    except InvalidSpecifier:
        draft.add_note("changed", entry.text, "not pinned, since only conda can state that version")
        return ""
