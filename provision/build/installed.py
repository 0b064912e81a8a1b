"""Installs and uninstalls an environment's extensions, and detects modifications to them."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from provision.build.wheels import BuiltWheel
from provision.environment import records
from provision.environment.model import Environment
from provision.environment.prefix import modify_environment
from provision.recipe.model import Extension
from provision.utils import fingerprints
from provision.utils.checks import Check
from provision.utils.errors import RefusedError
from provision.utils.files import hash_file, write_atomically


class InstalledExtension(msgspec.Struct, frozen=True, kw_only=True):
    """Recorded before installation, without `seal` and `record`, so that a kill leaves no untracked extension."""

    built: BuiltWheel
    listed: bool  # listed in the recipe, not installed by `provision build`
    packed: bool = False  # installed from a pack, so the checkout may be absent
    seal: str | None = None
    record: str | None = None  # digest of RECORD, which changes when another tool installs the package
    installed_ns: int = 0  # the file system's time when its inputs were last hashed


class ExtensionState(msgspec.Struct, kw_only=True):
    installed: dict[str, InstalledExtension] = {}
    checkouts: dict[str, Extension] = {}  # the recipe's path extensions by directory, for `provision build`


class ExtensionRegistry:
    """Modify only while holding the prefix lock."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.directory = environment.state_directory / "extensions"
        self.state = ExtensionState()
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self.state = msgspec.json.decode((self.directory / "state.json").read_bytes(), type=ExtensionState)
        self.installed = self.state.installed

    def is_intact(self, name: str) -> bool:
        installed_extension = self.installed[name]
        return installed_extension.seal is not None and installed_extension.seal == self._compute_fingerprint(
            installed_extension.built
        )

    def is_replaced(self, name: str) -> bool:
        """Whether the lock or the user has since installed the same package from elsewhere."""
        installed_extension, record = self.installed[name], self._record(self.installed[name].built)
        return self.is_locked(installed_extension.built.distribution) or (
            installed_extension.record is not None and record not in (None, installed_extension.record)
        )

    def is_locked(self, distribution: str) -> bool:
        from provision.resolve.wheels import get_conda_distributions

        locked = self.environment.locked
        return distribution in {*(wheel.name for wheel in locked.wheels), *get_conda_distributions(locked.conda)}

    def find_wheel(self, name: str) -> Path | None:
        """The environment's copy of the wheel, which survives `cache prune`."""
        built = self.installed[name].built
        return path if (path := self.directory / built.file).is_file() and hash_file(path) == built.sha256 else None

    def install(self, name: str, extension: InstalledExtension, wheel: Path) -> None:
        from provision.pypi.uv import make_resource_error, run_uv

        built, stored_wheel = extension.built, self.directory / extension.built.file
        self.check_not_locked(built.distribution)
        if name in self.installed and self.installed[name].built.distribution != built.distribution:
            self.remove(name)
        with modify_environment(self.environment, [built.distribution]):
            for other, installed_extension in list(self.installed.items()):
                if installed_extension.built.distribution == built.distribution:
                    del self.installed[other]
            self._save_entry(name, msgspec.structs.replace(extension, seal=None, record=None))
            start_ns = (self.directory / "state.json").stat().st_mtime_ns
            if wheel != stored_wheel:
                stored_wheel.unlink(missing_ok=True)
                try:
                    os.link(wheel, stored_wheel)
                except OSError:
                    shutil.copyfile(wheel, stored_wheel)
            # Bypasses uv's cache, which would retain every build and share its files by hard link.
            options = ["--no-deps", "--no-index", "--no-cache", "--reinstall", "--python", str(self.environment.python)]
            if not (result := run_uv(["pip", "install", *options, stored_wheel])).ok:
                raise make_resource_error(f"install `{name}`", result)
            seal, record = self._compute_fingerprint(built), self._record(built)
            self._save_entry(
                name,
                msgspec.structs.replace(
                    extension, seal=seal, record=record, installed_ns=extension.installed_ns or start_ns
                ),
            )

    def check_not_locked(self, distribution: str) -> None:
        if self.is_locked(distribution):
            hint = "list it under `[extensions]` in the recipe, which then replaces that package"
            raise RefusedError(
                f"the lock already installs `{distribution}`, and the next `create` would restore it", hint
            )

    def remove(self, name: str) -> None:
        from provision.pypi.installer import uninstall_wheels

        built = self.installed[name].built
        if not self.is_replaced(name) and self._find_dist_info(built):
            with modify_environment(self.environment):
                uninstall_wheels([built.distribution], self.environment.python)
        del self.installed[name]
        self.save()

    def save(self) -> None:
        if not (self.installed or self.state.checkouts):
            shutil.rmtree(self.directory, ignore_errors=True)
            return
        write_atomically(self.directory / "state.json", msgspec.json.encode(self.state))
        for file in set(os.listdir(self.directory)) - {
            "state.json",
            *(installed_extension.built.file for installed_extension in self.installed.values()),
        }:
            (self.directory / file).unlink()

    def _save_entry(self, name: str, installed_extension: InstalledExtension) -> None:
        self.installed[name] = installed_extension
        self.save()

    def _find_dist_info(self, built: BuiltWheel) -> Path | None:
        return next(iter(records.find_distributions(self.environment.site_packages).get(built.distribution, ())), None)

    def _compute_fingerprint(self, built: BuiltWheel) -> str | None:
        files = records.list_wheel_files(info) if (info := self._find_dist_info(built)) else None
        return fingerprints.compute_fingerprint([*(file.path for file in files), *built.in_place]) if files else None

    def _record(self, built: BuiltWheel) -> str | None:
        info = self._find_dist_info(built)
        return hash_file(info / "RECORD") if info and (info / "RECORD").is_file() else None


def make_extension_check(name: str, built: BuiltWheel) -> Check:
    return Check(name=f"extension {name}", status="passed" if built.imported else "skipped", detail=built.findings)


def check_extensions(environment: Environment) -> list[Check]:
    """The stored inspection result of each extension whose files are unchanged since the inspection."""
    extensions, checks = ExtensionRegistry(environment), []
    for name, installed_extension in extensions.installed.items():
        if extensions.is_intact(name):
            checks.append(make_extension_check(name, installed_extension.built))
        elif installed_extension.listed or not extensions.is_replaced(name):
            detail, fix = "its files are changed or missing", "run `provision create`"
            checks.append(Check(name=f"extension {name}", status="failed", detail=detail, fix=fix))
    return checks


def list_installed_wheels(environment: Environment) -> list[Path]:
    """The wheels of the recipe's extensions. Each holds its cache key, so another machine needs no source for it."""
    extensions, wheels = ExtensionRegistry(environment), []
    for name, installed_extension in extensions.installed.items():
        if not installed_extension.listed:
            continue
        if installed_extension.built.editable:
            raise RefusedError(
                f"`{name}` is editable, so its files are in its checkout", "remove `editable` to pack it"
            )
        if not (wheel := extensions.find_wheel(name)):
            raise RefusedError(f"the environment's wheel of `{name}` is missing or damaged", "run `provision create`")
        wheels.append(wheel)
    return wheels
