"""The library: each command as a typed function. None prints or exits; progress goes to an optional `listener`.

A name is loaded at its first use, so `plan`, `doctor` and `explain` never load rattler or uv.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from provision.api._build import build as build
    from provision.api._cache import cache_info as cache_info
    from provision.api._cache import prune_caches as prune_caches
    from provision.api._cache import push_cache as push_cache
    from provision.api._create import create as create
    from provision.api._edit import Edited as Edited
    from provision.api._edit import add as add
    from provision.api._edit import remove_dependencies as remove_dependencies
    from provision.api._explain import explain as explain
    from provision.api._export import export as export
    from provision.api._init import init as init
    from provision.api._lock import Locked as Locked
    from provision.api._lock import LockOutcome as LockOutcome
    from provision.api._lock import lock as lock
    from provision.api._pack import create_from_pack as create_from_pack
    from provision.api._pack import pack as pack
    from provision.api._plan import plan as plan
    from provision.api._recipes import list_recipes as list_recipes
    from provision.api._release import build_all_environments as build_all_environments
    from provision.api._run import environment_variables as environment_variables
    from provision.api._run import remove as remove
    from provision.api._run import run as run
    from provision.api._run import shell as shell
    from provision.api._state import Created as Created
    from provision.api._tree import tree as tree
    from provision.api._verify import verify as verify
    from provision.compat.plan import Choice as Choice
    from provision.compat.plan import ConflictError as ConflictError
    from provision.compat.plan import Plan as Plan
    from provision.compat.stack import Conflict as Conflict
    from provision.doctor import Diagnosis as Diagnosis
    from provision.doctor import doctor as doctor
    from provision.doctor import format_markdown as format_markdown
    from provision.explain import Cause as Cause
    from provision.explain import explain_stream as explain_stream
    from provision.explain import explain_text as explain_text
    from provision.importers.draft import Note as Note
    from provision.lock.changes import Change as Change
    from provision.probes.formatting import format_checks as format_checks
    from provision.recipe.find import list_builtin_names as list_builtin_names
    from provision.utils.checks import Check as Check
    from provision.utils.checks import Report as Report
    from provision.utils.errors import InputError as InputError
    from provision.utils.errors import ProvisionError as ProvisionError
    from provision.utils.errors import RefusedError as RefusedError
    from provision.utils.errors import ResourceError as ResourceError
    from provision.utils.events import Event as Event
    from provision.utils.events import Listener as Listener
    from provision.utils.events import Notice as Notice
    from provision.utils.events import Step as Step
    from provision.utils.redact import redact_secrets as redact_secrets

_NAMES = {
    "api._build": "build",
    "api._cache": "cache_info prune_caches push_cache",
    "api._create": "create",
    "api._edit": "Edited add remove_dependencies",
    "api._release": "build_all_environments",
    "api._tree": "tree",
    "lock.changes": "Change",
    "api._explain": "explain",
    "api._export": "export",
    "api._init": "init",
    "api._lock": "Locked LockOutcome lock",
    "api._pack": "create_from_pack pack",
    "api._plan": "plan",
    "api._recipes": "list_recipes",
    "api._run": "environment_variables remove run shell",
    "api._state": "Created",
    "api._verify": "verify",
    "compat.plan": "Choice ConflictError Plan",
    "compat.stack": "Conflict",
    "doctor": "Diagnosis format_markdown doctor",
    "explain": "Cause explain_stream explain_text",
    "importers.draft": "Note",
    "probes.formatting": "format_checks",
    "recipe.find": "list_builtin_names",
    "utils.checks": "Check Report",
    "utils.errors": "InputError ProvisionError RefusedError ResourceError",
    "utils.events": "Event Listener Notice Step",
    "utils.redact": "redact_secrets",
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}


if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"provision.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
