"""Whether `create` has nothing to do."""

from pathlib import Path

from msgspec.structs import replace

from provision.api._state import Created, Stamp, are_records_unchanged, compute_request_key, read_state
from provision.environment.model import open_environment
from provision.host.machine import Machine, detect_platform
from provision.lock.file import read_lock
from provision.recipe.model import Recipe
from provision.standalone.activate import read_activation
from provision.utils.checks import Check
from provision.utils.events import Listener


def find_current_result(
    recipe: Recipe, prefix: Path, gpus: tuple[str, ...], machine: Machine, verify: bool, listener: Listener
) -> Created | None:
    done = _read_stamped_result(recipe, prefix, gpus, machine, verify)
    if not (done and recipe.get_platform_spec(detect_platform()).extensions):
        return done
    from provision.environment.prefix import lock_prefix

    # Checkouts are compared with the environment's files, which another process must not change meanwhile.
    with lock_prefix(prefix, listener, create=False):
        done = _read_stamped_result(recipe, prefix, gpus, machine, verify)
        return done if done and _are_checkouts_built(recipe, prefix) else None


def _read_stamped_result(
    recipe: Recipe, prefix: Path, gpus: tuple[str, ...], machine: Machine, verify: bool
) -> Created | None:
    stamp = read_state(prefix, Stamp)
    if not (stamp and stamp.key == compute_request_key(recipe, gpus, machine) and stamp.verified >= verify):
        return None
    if not read_activation(str(prefix)) or not are_records_unchanged(prefix, stamp):
        return None
    probes = Check(name="probes", status="skipped", detail="nothing has changed: `provision verify` runs them again")
    return replace(stamp.created, changed=False, ran_on_gpu=False, checks=(probes,))


def _are_checkouts_built(recipe: Recipe, prefix: Path) -> bool:
    from provision.api._current_lock import get_stale_reason
    from provision.build.extensions import are_extensions_current

    lock = read_lock(recipe.lock_path)
    return not get_stale_reason(recipe, lock) and are_extensions_current(open_environment(prefix), lock, recipe)
