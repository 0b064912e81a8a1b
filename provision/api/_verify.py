"""`verify`: an environment's files, then its probes."""

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from provision.api._state import Origin, read_state
from provision.api._sync import select_prefix
from provision.environment.clobbers import find_clobber_conflicts
from provision.environment.imports import check_imports
from provision.environment.integrity import IntegrityReport, inspect_files
from provision.environment.model import Environment, open_environment, resolve_prefix
from provision.environment.prefix import list_built_distributions, lock_prefix, mark_dirty
from provision.probes.report import check_bundle_directory
from provision.probes.verification import verify_probes
from provision.recipe.parse import read_recipe
from provision.utils.checks import Check, Report
from provision.utils.events import Listener, ignore_event, report_step
from provision.utils.files import is_writable

_MAX_REPORTED_FILES = 5


def verify(
    *,
    prefix: str | Path | None = None,
    environment: str | None = None,
    require_gpu: bool = False,
    bundle: str | Path | None = None,
    listener: Listener = ignore_event,
) -> Report:
    """Check the files, then compile and run the probes. A damaged environment is marked for `create` to repair."""
    resolved_prefix, directory = resolve_prefix(select_prefix(prefix, environment)), Path(bundle) if bundle else None
    if directory:
        check_bundle_directory(directory)
    with ExitStack() as stack:
        stack.enter_context(lock_prefix(resolved_prefix, listener, create=False))
        installed = open_environment(resolved_prefix)
        with report_step(listener, "Checking files"):
            inspection = inspect_files(installed, list_built_distributions(resolved_prefix))
            files = _check_files(inspection, installed)
        # A job on a cluster may see the environment read-only.
        temp_directory = (
            None if is_writable(installed.state_directory) else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        try:
            report = verify_probes(
                installed,
                [
                    files,
                    *_check_clobbers(installed),
                    *_check_extensions(installed),
                    *_check_recipe_imports(installed),
                ],
                listener,
                directory=temp_directory,
                bundle=directory,
            )
        finally:
            if files.status == "failed":
                with suppress(OSError):
                    mark_dirty(resolved_prefix, inspection.modified_paths)
    if require_gpu and not report.ran_on_gpu:
        check = Check(
            name="required GPU", status="failed", detail="no probe ran on a GPU", fix="run `provision doctor`"
        )
        return replace(report, ok=False, checks=(*report.checks, check))
    return report


def _check_extensions(environment: Environment) -> list[Check]:
    if not list_built_distributions(environment.prefix):
        return []
    from provision.build.installed import check_extensions

    return check_extensions(environment)


def _check_recipe_imports(environment: Environment) -> list[Check]:
    origin = read_state(environment.prefix, Origin)
    if not origin or not (path := Path(origin.recipe)).is_absolute() or not path.is_file():
        return []
    return check_imports(environment, read_recipe(path, environment=origin.environment).imports, path.parent)


def _check_clobbers(environment: Environment) -> list[Check]:
    conflicts = find_clobber_conflicts(environment)
    return [
        Check(name="conda packages", status="failed", detail=conflict.message, fix=conflict.fix)
        for conflict in conflicts
    ]


def _check_files(integrity_report: IntegrityReport, environment: Environment) -> Check:
    if not integrity_report.damage:
        return Check(
            name="files", status="passed", detail=f"{integrity_report.files:,} files are as they were installed"
        )
    faults = [
        f"{owner}: {fault}" for owner, package_faults in integrity_report.damage.items() for fault in package_faults
    ]
    omitted_faults = [f"and {len(faults) - _MAX_REPORTED_FILES} more"] if faults[_MAX_REPORTED_FILES:] else []
    fix = f"repair it with `provision create --prefix {environment.prefix}`"
    return Check(
        name="files", status="failed", detail="\n".join([*faults[:_MAX_REPORTED_FILES], *omitted_faults]), fix=fix
    )
