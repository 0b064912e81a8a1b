"""Resolving wheels with uv, for any platform."""

import re
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import tomli_w
from packaging import tags
from packaging.utils import parse_wheel_filename

from provision.compat.properties import PYPI
from provision.lock.packages import Wheel
from provision.pypi.indexes import Indexes
from provision.pypi.uv import get_target_arguments, make_resource_error, run_uv
from provision.utils.errors import ProvisionError, RefusedError, ResourceError
from provision.utils.network import NETWORK_HINT, split_login
from provision.utils.platforms import PLATFORMS, is_windows
from provision.utils.process import ProcessResult
from provision.utils.versions import parse_version

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_UNREACHABLE = (
    r"could not be queried|lack of valid authentication|403 Forbidden|network was disabled|not found in the cache"
)


class WheelRequest(msgspec.Struct, frozen=True, kw_only=True):
    """`package_indexes` restricts packages to a named index. `provided` are the versions that conda installs."""

    platform: str
    python: str
    glibc: str | None
    requirements: tuple[str, ...]
    constraints: tuple[str, ...] = ()
    package_indexes: dict[str, str] = {}
    provided: dict[str, str] = {}
    keep: tuple[Wheel, ...] = ()
    toolkit_constraints: tuple[str, ...] = ()  # dropped if they leave no solution, for a clearer error
    files: dict[str, str] = {}  # name -> the URL of a local wheel, which is not part of the result
    newest_bounds: tuple[str, ...] = ()  # constraints that are dropped if they leave no solution
    strict: bool = False  # a release with wheels for another Python only is an error, not a reason to backtrack
    no_dependencies: bool = False
    accepts_sdists: bool = False  # sdist-only releases are left out of the result, and are no error
    overrides: tuple[str, ...] = ()
    exclude_newer: datetime | None = None
    offline: bool = False
    recipe_cutoff: datetime | None = None  # the recipe's `exclude-newer`
    cutoff_exempt: frozenset[str] = frozenset()  # the packages that `recipe_cutoff` does not apply to
    binary_only: frozenset[str] | None = None  # the packages that must have a wheel; None for all
    sdists: dict[str, str] = {}  # name -> version, of the sdists that the solution may contain
    preferred_sdists: dict[str, str] = {}  # name -> version, from the previous lock
    sdist_metadata: dict[tuple[str, str], tuple[str, ...]] = {}  # (name, version) -> requirements


class MissingMetadataError(RefusedError):
    """uv would have to run an sdist's build backend to learn its requirements."""

    def __init__(self, name: str, version: str) -> None:
        super().__init__(f"cannot read the requirements of `{name}=={version}`", "list it under `[extensions]`")
        self.name, self.version = name, version


class MissingWheelsError(RefusedError):
    """The releases `versions` of the solution, by name, have no wheel for the target."""

    def __init__(self, versions: dict[str, str], platform: str) -> None:
        super().__init__(f"`{min(versions)}` has no wheel on an index for {platform}", "move it to `[extensions]`")
        self.versions = versions


class SourceOnlyError(RefusedError):
    """The required package `package_name` has no wheel."""

    def __init__(self, message: str, package_name: str) -> None:
        super().__init__(message, f"`{package_name}` has only an sdist: move it to `[extensions]`")
        self.package_name = package_name


def solve_wheels(request: WheelRequest, indexes: Indexes) -> tuple[Wheel, ...]:
    wheels = _run_uv_compile(request, indexes)
    if request.binary_only is not None or not any(parse_version(wheel.version).is_prerelease for wheel in wheels):
        return wheels
    # Otherwise uv selects an unrequested pre-release instead of failing on an sdist-only package.
    try:
        return _run_uv_compile(request, indexes, "--prerelease=explicit")
    except SourceOnlyError:
        raise
    except RefusedError:
        return wheels


def _run_uv_compile(request: WheelRequest, indexes: Indexes, *options: str) -> tuple[Wheel, ...]:
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        project, variables = _make_uv_project(request, indexes)
        (directory / "pyproject.toml").write_text(tomli_w.dumps(project), "utf-8")
        stubs = [
            f"{name} @ {_write_stub_wheel(directory, name, number).as_uri()}"
            for name, number in request.provided.items()
        ]
        stubs += [f"{name} @ {url}" for name, url in request.files.items()]
        pins = [f"{name}=={version}" for name, version in request.sdists.items()]
        (directory / "constraints.txt").write_text(
            "\n".join([*request.constraints, *request.toolkit_constraints, *stubs, *pins]), "utf-8"
        )
        (directory / "overrides.txt").write_text("\n".join(request.overrides), "utf-8")
        # uv keeps the versions that it finds in its output file.
        preferences = [{"name": wheel.name, "version": wheel.version} for wheel in request.keep]
        preferences += [{"name": name, "version": version} for name, version in request.preferred_sdists.items()]
        output = directory / "pylock.toml"
        output.write_text(
            tomli_w.dumps({"lock-version": "1.0", "created-by": "provision", "packages": preferences}), "utf-8"
        )
        arguments = [
            *("pip", "compile", "--quiet", "--directory", temp_directory, "pyproject.toml", *options),
            *("--constraints", "constraints.txt", "--output-file", output.name),
            *(["--overrides", "overrides.txt"] if request.overrides else []),
            *_configure_sdists(request, directory, variables),
            *get_target_arguments(request.platform, request.python, request.glibc),
            *(["--no-deps"] if request.no_dependencies else []),
            *(["--offline"] if request.offline else []),
            *_get_exclude_newer_arguments(request),
        ]
        result = run_uv(arguments, indexes, variables=variables)
        if not result.ok:
            raise _make_solve_error(request, result)
        packages = tomllib.loads(output.read_text("utf-8")).get("packages", ())
    external = {*request.provided, *request.sdists, *request.files}
    selected = [(package, _select_wheel(package, request)) for package in packages if package["name"] not in external]
    missing = {package["name"]: package.get("version", "") for package, wheel in selected if not wheel}
    if missing and not request.no_dependencies:
        raise MissingWheelsError(missing, request.platform)
    return tuple(wheel for _, wheel in selected if wheel)


def _configure_sdists(request: WheelRequest, directory: Path, variables: dict[str, str]) -> list[str]:
    """Return uv's arguments, and extend `variables` so that no build backend can run."""
    if request.binary_only is None:
        return ["--only-binary=:all:"]
    metadata = [
        {"name": name, "version": version, "requires-dist": requirements}
        for (name, version), requirements in request.sdist_metadata.items()
    ]
    (directory / "settings.toml").write_text(tomli_w.dumps({"dependency-metadata": metadata}), "utf-8")
    # uv has no option that accepts sdists but refuses to build them. This ends a backend's Python at start-up; uv's
    # query of the interpreter runs with `-I`, which ignores the variable.
    (directory / "sitecustomize.py").write_text("import os; os._exit(1)")
    variables["PYTHONPATH"] = str(directory)
    binary_only = (f"--only-binary={name}" for name in sorted(request.binary_only))
    return ["--config-file=settings.toml", "--no-build-isolation", *binary_only]


def get_required_glibc(wheel: Wheel) -> str | None:
    """The oldest glibc that any of the wheel's tags supports."""
    minors = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", wheel.file)]
    return f"2.{min(minors)}" if minors else None


def _make_uv_project(request: WheelRequest, indexes: Indexes) -> tuple[dict[str, Any], dict[str, str]]:
    """Only a project file can tie a package to an index. Logins go in variables, and so never to disk."""
    variables = {"UV_DEFAULT_INDEX": url} if (url := indexes.get_url(PYPI)) else {}
    explicit = []
    for name in sorted(set(request.package_indexes.values())):
        url, login = split_login(indexes.get_url(name) or "")
        explicit.append({"name": name, "url": url, "explicit": True})
        if login:
            stem = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
            variables |= {f"{stem}_USERNAME": login[0], f"{stem}_PASSWORD": login[1]}
    sources = {package: {"index": name} for package, name in request.package_indexes.items()}
    project = {"name": "your-recipe", "version": "0", "dependencies": list(request.requirements)}
    return {"project": project, "tool": {"uv": {"sources": sources, "index": explicit}}}, variables


def _get_exclude_newer_arguments(request: WheelRequest) -> Iterator[str]:
    if not (cutoffs := list(filter(None, (request.exclude_newer, request.recipe_cutoff)))):
        return
    yield f"--exclude-newer={min(cutoffs).isoformat()}"
    exempt = dict.fromkeys(
        request.cutoff_exempt, request.exclude_newer.isoformat() if request.exclude_newer else "false"
    )
    # Most files on the PyTorch indexes have no date, and the family's versions are pinned anyway.
    exempt |= {package: "false" for package, index in request.package_indexes.items() if index.startswith("pytorch-")}
    yield from (f"--exclude-newer-package={package}={cutoff}" for package, cutoff in sorted(exempt.items()))


def _write_stub_wheel(directory: Path, name: str, number: str) -> Path:
    """A stub for a conda package, whose version may be on no index. Conflicts with it are still detected."""
    stem = f"{name.replace('-', '_')}-{parse_version(number)}"
    path = directory / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return path


def _make_solve_error(request: WheelRequest, result: ProcessResult) -> ProvisionError:
    reason = result.output
    if unbuilt := re.search(r"(?s)Failed to (?:download and )?build `([\w.-]+)==([^`]+)`.*build backend", reason):
        return MissingMetadataError(unbuilt[1], unbuilt[2])
    if "No solution found" not in reason or re.search(_UNREACHABLE, reason):
        return make_resource_error(f"resolve the wheels for {request.platform}", result)
    # A sign-in page that replaces the index page parses as a project with no files.
    filtered = request.exclude_newer or request.recipe_cutoff or "Pre-releases are available" in reason
    if not filtered and (empty := re.search(r"there are no versions of ([\w.-]+) ", reason)):
        return ResourceError(f"the index's page for `{empty[1]}` lists no files", NETWORK_HINT)
    message = (
        f"no set of wheels for {request.platform} and Python {request.python} fits: {_truncate_explanation(reason)}"
    )
    if source_only := re.search(r"Wheels are required for `([^`]+)`", reason):
        return SourceOnlyError(message, source_only[1])
    absent = re.search(r"(\S+) was not found in the package registry|there is no version of ([\w-]+)", reason)
    if absent and (name := absent[1] or absent[2]) in request.package_indexes:
        hint = (
            f"`{name}` is taken only from the index "
            f"`{request.package_indexes[name]}`: check its mirror, or drop the package"
        )
        return RefusedError(message, hint)
    return RefusedError(message, "loosen or remove the requirement named above")


def _truncate_explanation(explanation: str) -> str:
    """uv's reasoning can run to pages, and ends with its conclusion."""
    lines = explanation.partition("No solution found when resolving dependencies")[2].strip().splitlines()
    return "\n".join(lines if len(lines) <= 20 else [*lines[:4], "  ...", *lines[-14:]]).removeprefix("cause: ")


def _select_wheel(package: Mapping[str, Any], request: WheelRequest) -> Wheel | None:
    name, rank = package["name"], rank_tags(request.platform, request.python, request.glibc)
    compatible = []
    for entry in package.get("wheels", ()):
        file = entry.get("name") or unquote(urlsplit(entry.get("url") or entry["path"]).path).rpartition("/")[2]
        _, _, build, wheel_tags = parse_wheel_filename(file)
        if ranks := [rank[tag] for tag in wheel_tags if tag in rank]:
            compatible.append(((-min(ranks), build), file, entry))
    if not compatible:
        return None
    _, file, entry = max(compatible, key=lambda candidate: candidate[:2])
    if "sha256" not in entry.get("hashes", {}):
        raise RefusedError(f"the index gives no sha256 for `{file}`", "use an index that gives one, or none at all")
    index = request.package_indexes.get(name, PYPI)
    number = str(parse_wheel_filename(file)[1])
    # Indexes differ in whether they give sizes, and a change of mirror should not change a lock.
    locked_wheels = (
        wheel for wheel in request.keep if (wheel.index, wheel.sha256) == (index, entry["hashes"]["sha256"])
    )
    candidate = Wheel(
        name=name, version=number, index=index, file=file, sha256=entry["hashes"]["sha256"], size=entry.get("size")
    )
    return next((wheel for wheel in locked_wheels if wheel.file == file), candidate)


@cache
def rank_tags(platform: str, python: str, glibc: str | None) -> dict[tags.Tag, int]:
    machine, release = PLATFORMS[platform].machine, parse_version(python).release[:2]
    systems = ["win_amd64"]
    if not is_windows(platform):
        minors = range(parse_version(glibc or "2.28").minor, 4, -1)
        names = [name for minor in minors for name in (f"manylinux_2_{minor}", _OLD_MANYLINUX.get(minor)) if name]
        systems = [f"{name}_{machine}" for name in (*names, "linux")]
    interpreter = f"cp{release[0]}{release[1]}"
    ordered = [
        *tags.cpython_tags(release, [interpreter + ("m" if release < (3, 8) else "")], systems),
        *tags.compatible_tags(release, interpreter, systems),
    ]
    return {tag: index for index, tag in reversed(list(enumerate(ordered)))}
