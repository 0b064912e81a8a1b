"""Returns an inspected wheel for a request, from the cache or by building it."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from provision.build import cache
from provision.build.archives import repack_wheel, unpack_wheel
from provision.build.backend import run_backend
from provision.build.cache import CachedWheel, Provenance
from provision.build.compatibility import install_headers, select_rules
from provision.build.compile_commands import store_compile_commands
from provision.build.inputs import InputContext, find_changed_inputs, get_input_paths, hash_inputs, read_report
from provision.build.inspection import (
    NOT_IMPORTED,
    inspect_device_code,
    inspect_loading,
    inspect_prebuilt,
    inspect_run_paths,
    list_top_level_modules,
)
from provision.build.patches import apply_patches
from provision.build.relocation import relocate_binary
from provision.build.request import BuildRequest, get_key_parts
from provision.build.shared_cache import fetch_shared_wheel
from provision.build.source_tree import (
    SourceTree,
    find_cmake_directories,
    find_inplace_modules,
    get_copy_root,
    sync_tree,
)
from provision.build.target import BuildTarget
from provision.pypi.project import Project, read_project
from provision.utils.elf import Binary, find_binaries
from provision.utils.errors import InputError
from provision.utils.events import Listener, Notice
from provision.utils.files import hash_file, remove_tree, write_atomically


class BuiltWheel(Provenance, frozen=True, kw_only=True):
    """A wheel that passed inspection in an environment with `packages`."""

    file: str
    sha256: str
    packages: str
    loads: str
    cached: bool = False
    editable: bool = False
    in_place: tuple[str, ...] = ()  # the binaries that an editable build left in its checkout

    @property
    def distribution(self) -> str:
        return canonicalize_name(self.file.partition("-")[0])

    @property
    def findings(self) -> str:
        return f"{self.device_code}; {self.loads}"

    @property
    def imported(self) -> bool:
        return not self.loads.startswith(NOT_IMPORTED)


@contextmanager
def ensure_wheel(request: BuildRequest, target: BuildTarget, listener: Listener) -> Iterator[tuple[BuiltWheel, Path]]:
    """Yield a wheel that passed inspection in `target`. Its file exists until the block exits."""
    parts = get_key_parts(request, target)
    key = cache.compute_wheel_key(parts)
    log = cache.get_log_path(request.name, key)
    if request.editable:
        with _lock_build_directory(request, target, listener) as work:
            yield _build_editable(request, parts, work, log, target, listener)
        return
    with cache.lock_cache_directory(cache.get_wheel_cache_directory() / key, f"building {request.name}", listener):
        cached_wheel = cache.find_cached_wheel(key)
        if not (cached_wheel or request.force):
            cached_wheel = fetch_shared_wheel(request.name, key, listener)
        if cached_wheel and not is_reusable(cached_wheel, request, target):
            cached_wheel = None
        if cached_wheel is None and not request.checkout and not request.force:
            _report_cache_miss(request.name, parts, listener)
        entry = cached_wheel or _build_wheel(request, parts, log, target, listener)
        # A wheel that fails here stays cached: the fix is usually another package version, not a rebuild.
        if not (loads := entry.loads.get(target.packages)):
            loads = _test_wheel_import(request, entry.path, target, log)
            if not loads.startswith(NOT_IMPORTED):  # a machine with a GPU may share this cache
                cache.write_entry(msgspec.structs.replace(entry, loads=entry.loads | {target.packages: loads}))
        fields: dict[str, Any] = msgspec.structs.asdict(entry) | {"loads": loads}
        yield BuiltWheel(**fields, packages=target.packages, cached=cached_wheel is not None), entry.path


def is_reusable(provenance: Provenance, request: BuildRequest, target: BuildTarget, *, installed_ns: int = 0) -> bool:
    """Whether a wheel with the key of `request` is what a build would give. `installed_ns` is 0 unless installed."""
    if request.packed_parts:
        return True
    # Like a wheel from an index, a pinned source is not rebuilt once it is installed.
    if request.force or (provenance.unobserved and (request.checkout or not installed_ns)):
        return False
    context = InputContext(target=target, source_root=request.source_root)
    return not any(find_changed_inputs(provenance.inputs, context, since_ns=installed_ns))


def _report_cache_miss(name: str, parts: dict[str, str], listener: Listener) -> None:
    others = [entry.parts for entry in cache.list_cached_wheels() if entry.name == name]
    differences = [[part for part in parts if parts[part] != other.get(part)] for other in others]
    if nearest := min(differences, key=len, default=None):
        listener(Notice(text=f"the cached wheel of {name} does not fit: it differs in {', '.join(nearest)}"))


def _build_wheel(
    request: BuildRequest, parts: dict[str, str], log: Path, target: BuildTarget, listener: Listener
) -> CachedWheel:
    with _lock_build_directory(request, target, listener) as work:
        if request.fetch_prebuilt:
            return _import_prebuilt(request, request.fetch_prebuilt(), parts, work, target)
        tree = request.tree(work / "download")
        directory = sync_tree(tree, work / "source")
        apply_patches(request.patches, get_copy_root(tree, work / "source"))
        project = read_project(directory)
        wheel, inputs, unobserved = _compile_project(request, project, tree, directory, work, log, target, listener)
        unpacked = unpack_wheel(wheel, work / "unpacked")
        files = [path for path in unpacked.rglob("*") if path.is_file()]
        binaries = find_binaries(files)
        compiled = _list_compiled_files(files, binaries)
        device_code = inspect_device_code(request, project, tree, files, compiled, target)
        if binaries:
            for binary in binaries:
                relocate_binary(binary, unpacked, work, target)
            inspect_run_paths(request.name, find_binaries(binary.path for binary in binaries))
        provenance = Provenance(
            name=request.name,
            parts=parts,
            inputs=inputs,
            device_code=device_code,
            compiled=bool(compiled),
            unobserved=unobserved,
        )
        next(unpacked.glob("*.dist-info")).joinpath(cache.PROVENANCE_FILE).write_bytes(msgspec.json.encode(provenance))
        entry = cache.store_wheel(provenance, repack_wheel(unpacked, wheel))
        for result in (unpacked, wheel.parent) if request.checkout else (work,):  # only a checkout will change
            remove_tree(result)
    return entry


def _import_prebuilt(
    request: BuildRequest, wheel: Path, parts: dict[str, str], work: Path, target: BuildTarget
) -> CachedWheel:
    """Inspect the maker's wheel like a built one, and cache it with a provenance, so that packs carry it."""
    try:
        unpacked = unpack_wheel(wheel, work / "unpacked")
        files = [path for path in unpacked.rglob("*") if path.is_file()]
        binaries = find_binaries(files)
        device_code = inspect_prebuilt(wheel.name, _list_compiled_files(files, binaries), target)
        for binary in binaries:
            relocate_binary(binary, unpacked, work, target)
        provenance = Provenance(name=request.name, parts=parts, inputs={}, device_code=device_code, compiled=True)
        next(unpacked.glob("*.dist-info")).joinpath(cache.PROVENANCE_FILE).write_bytes(msgspec.json.encode(provenance))
        return cache.store_wheel(provenance, repack_wheel(unpacked, work / wheel.name))
    finally:
        remove_tree(work, ignore_errors=True)


def _build_editable(
    request: BuildRequest, parts: dict[str, str], work: Path, log: Path, target: BuildTarget, listener: Listener
) -> tuple[BuiltWheel, Path]:
    """The binaries are written to the checkout, so the wheel is never cached."""
    tree = request.tree(work)
    project = read_project(tree.project)
    if request.patches:  # the compilers read the patched copy in place of the checkout
        if not project.backend.startswith("setuptools"):
            raise InputError(
                f"`{request.name}` is not built by setuptools, so its `patches` need a copy", "remove `editable`"
            )
        sync_tree(tree, work / "source")
        apply_patches(request.patches, copy_root := get_copy_root(tree, work / "source"), native_only=True)
        request = replace(request, source_redirect=(str(tree.root), str(copy_root)))
    (started := work / "started").touch()
    wheel, inputs, unobserved = _compile_project(request, project, tree, tree.project, work, log, target, listener)
    unpacked = unpack_wheel(wheel, work / "unpacked")
    in_place = [path for path in find_inplace_modules(tree.project) if path.stat().st_ctime >= started.stat().st_mtime]
    made = [*in_place, *(path for path in unpacked.rglob("*") if path.is_file())]
    files = [tree.root / name for name in tree.files if (tree.root / name).is_file()]
    binaries = find_binaries(made)
    device_code = inspect_device_code(request, project, tree, files, _list_compiled_files(made, binaries), target)
    modules = _list_editable_modules(request, unpacked, tree.project)
    loads = inspect_loading(request, unpacked, modules, binaries, target, log)
    built = BuiltWheel(
        name=request.name,
        parts=parts,
        inputs=inputs,
        device_code=device_code,
        compiled=bool(binaries),
        unobserved=unobserved,
        file=wheel.name,
        sha256=hash_file(wheel),
        packages=target.packages,
        loads=loads,
        editable=True,
        in_place=tuple(map(str, in_place)),
    )
    return built, wheel


@contextmanager
def _lock_build_directory(request: BuildRequest, target: BuildTarget, listener: Listener) -> Iterator[Path]:
    """One directory per checkout, stack and prefix, reused after an edit or a failure."""
    template_values = {"source": str(request.checkout or request.source), "at": f"{request.editable} {target.prefix}"}
    name = f"{request.name}-{cache.compute_wheel_key(get_key_parts(request, target) | template_values)[:12]}"
    # nvcc and build scripts break on a path with a space or the like, which a prefix never has.
    is_shell_safe = re.fullmatch(r"[\w./\\:@+~-]+", str(cache.get_build_root()))
    with cache.lock_cache_directory(
        (cache.get_build_root() if is_shell_safe else target.state_directory / "builds") / name,
        f"building {request.name}",
        listener,
    ) as directory:
        if request.force:
            remove_tree(directory)
            directory.mkdir()
        yield directory


def _compile_project(
    request: BuildRequest,
    project: Project,
    tree: SourceTree,
    directory: Path,
    work: Path,
    log: Path,
    target: BuildTarget,
    listener: Listener,
) -> tuple[Path, dict[str, str], str | None]:
    """Return the wheel, its inputs, and the reason why they are incomplete, if they are."""
    context, inputs_path = InputContext(target=target, source_root=request.source_root), work / "inputs.json"
    _discard_stale_outputs(work, inputs_path, context)
    request = _add_compatibility_flags(request, tree, work, target, listener)
    (start_marker := work / "started").touch()
    try:
        wheel = run_backend(request, project, directory, work, log, target, listener)
    finally:
        if request.checkout:
            store_compile_commands(tree, work, target)
        report = read_report(work, directory, target)
        inputs = hash_inputs(report, tree, work, context)
        start_ns = start_marker.stat().st_mtime_ns
        for name, path in get_input_paths(inputs, context).items():
            is_output = request.editable and path.is_relative_to(tree.root)
            if not is_output and path.is_file() and start_ns < path.stat().st_mtime_ns <= time.time_ns():
                inputs[name] = "modified during the build"
        write_atomically(inputs_path, json.dumps(inputs))
    if report.unobserved:
        listener(
            Notice(text=f"{request.name} is not cached: provision cannot record the inputs of {report.unobserved}")
        )
    return wheel, inputs, report.unobserved


def _add_compatibility_flags(
    request: BuildRequest, tree: SourceTree, work_directory: Path, target: BuildTarget, listener: Listener
) -> BuildRequest:
    paths = (path for name in tree.files if (path := tree.root / name).is_relative_to(tree.project))
    if rules := select_rules(target.compatibility_rules, paths):
        listener(
            Notice(text=f"{request.name} is built with compatibility for {', '.join(rule.name for rule in rules)}")
        )
    nvcc_flags, cxx_flags = install_headers(rules, work_directory / "compatibility", target.cuda_home)
    known = replace(
        request.known,
        nvcc_flags=tuple(dict.fromkeys((*request.known.nvcc_flags, *nvcc_flags))),
        cxx_flags=(*request.known.cxx_flags, *cxx_flags),
    )
    return replace(request, known=known)


def _discard_stale_outputs(work_directory: Path, inputs_path: Path, context: InputContext) -> None:
    """Delete the outputs of earlier builds that ninja or CMake could wrongly consider up to date."""
    if not inputs_path.exists():
        return
    changed_names = list(find_changed_inputs(json.loads(inputs_path.read_bytes()), context))
    cmake_directories = find_cmake_directories(work_directory)
    # They compare times, so they miss a file that was replaced by an older one, and a header that shadows another.
    has_older_file = any(
        path.exists() and path.stat().st_mtime <= inputs_path.stat().st_mtime
        for path in get_input_paths(changed_names, context).values()
    )
    if has_older_file or any(name.startswith(("list:system:", "list:source:..")) for name in changed_names):
        for directory in (work_directory / "objects", *cmake_directories):
            remove_tree(directory, ignore_errors=True)
    # They do not track the libraries that `-l` finds.
    for directory in (*cmake_directories, *([work_directory / "objects"] if changed_names else [])):
        for library in directory.rglob("*.so"):
            library.unlink()


def _list_editable_modules(request: BuildRequest, unpacked: Path, checkout: Path) -> list[str]:
    """An editable wheel holds no modules, and only setuptools lists them."""
    listed = (path.read_text(encoding="utf-8").split() for path in unpacked.glob("*.dist-info/top_level.txt"))
    is_there = any(
        (checkout / subdirectory / request.module / "__init__.py").is_file() for subdirectory in (".", "src", "python")
    )
    declared_modules = [request.module] if is_there else []
    return list_top_level_modules(request, [f"{name}.py" for names in listed for name in names]) or declared_modules


def get_staging_directory(target: BuildTarget) -> Path:
    return target.site_packages.with_name("provision-trial")


def _test_wheel_import(request: BuildRequest, wheel: Path, target: BuildTarget, log: Path) -> str:
    """Load the wheel beside site-packages, where its run paths are valid, before it replaces the installed one."""
    trial = get_staging_directory(target)
    try:
        files = [
            path for path in unpack_wheel(wheel, trial).rglob("*") if ".data" not in path.relative_to(trial).parts[0]
        ]
        modules = list_top_level_modules(request, [path.relative_to(trial).as_posix() for path in files])
        return inspect_loading(request, trial, modules, find_binaries(files), target, log)
    finally:
        remove_tree(trial, ignore_errors=True)


def _list_compiled_files(files: list[Path], binaries: list[Binary]) -> list[Path]:
    others = [path for path in files if path.suffix in (".pyd", ".dll", ".cubin", ".fatbin", ".a")]
    return [*(binary.path for binary in binaries), *others]
