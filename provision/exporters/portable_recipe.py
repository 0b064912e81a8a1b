"""A recipe and its lock as they go into a pack or a Dockerfile: without comments or secrets."""

from collections.abc import Iterator
from typing import Any

import msgspec
import tomli_w

from provision.lock.file import format_lock
from provision.lock.model import Lock
from provision.recipe.credentials import strip_credentials
from provision.recipe.merge import select_environment
from provision.recipe.model import Recipe
from provision.recipe.parse import SIZE_LIMIT, parse_recipe
from provision.utils.files import parse_toml, read_text
from provision.utils.redact import is_secret_variable


def render_portable_files(recipe: Recipe, lock: Lock, *, strip_paths: bool = False) -> tuple[str, str]:
    """Return the texts of `recipe` and `lock`. `strip_paths` replaces the paths of extensions with placeholders."""
    document = _strip_url_credentials(parse_toml(read_text(recipe.path, SIZE_LIMIT), recipe.path))
    document = select_environment(document, recipe.environment)
    for key in ("verify", "tasks"):  # they refer to the recipe's directory, which is not exported
        document.pop(key, None)
    if "env" in document:
        document["env"] = {key: value for key, value in document["env"].items() if not is_secret_variable(key, value)}
    for name, entry in _list_extension_tables(document):
        if strip_paths and "path" in entry:
            entry |= {"path": f"packed/{name}", "editable": False}
        if "env" in entry:
            entry["env"] = {key: value for key, value in entry["env"].items() if not is_secret_variable(key, value)}
    text = tomli_w.dumps(document)
    return text, format_lock(
        msgspec.structs.replace(lock, recipe_digest=parse_recipe(text, recipe.path).compute_digest())
    )


def _list_extension_tables(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for tables in (document, document.get("linux", {}), document.get("windows", {})):
        yield from ((name, entry) for name, entry in tables.get("extensions", {}).items() if isinstance(entry, dict))


def _strip_url_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strip_url_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strip_url_credentials, value))
    return strip_credentials(value) if isinstance(value, str) else value
