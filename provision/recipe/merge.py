"""Applies a recipe's override tables: `[linux]`, `[windows]` and `[environments.NAME]`."""

from typing import Any

SYSTEMS = ("linux", "windows")


def merge_tables(base: Any, override: Any, key: str = "") -> Any:
    """Tables merge and lists extend. Anything else is replaced, and so are `gpus` and each extension."""
    if isinstance(base, dict) and key != "extensions":
        return base | {name: merge_tables(base.get(name), value, name) for name, value in override.items()}
    if isinstance(base, dict):
        return base | override
    if isinstance(base, tuple | list) and key not in ("gpus", "torch", "platforms"):
        return type(base)(dict.fromkeys([*base, *override]))
    return override


def select_environment(document: dict[str, Any], name: str | None) -> dict[str, Any]:
    """`document` without `[environments]`, and with the tables of the environment `name` applied last."""
    selected = {key: value for key, value in document.items() if key != "environments"}
    if name is None:
        return selected
    overrides = document["environments"][name]
    shared = {
        key: value for key, value in overrides.items() if key in ("stack", "target", "dependencies", "extensions")
    }
    if "target" in shared:
        shared["target"] = {key: value for key, value in shared["target"].items() if key != "platforms"}
    for system in selected.keys() & SYSTEMS:
        selected[system] = merge_tables(selected[system], shared)
    merged: dict[str, Any] = merge_tables(selected, overrides)
    return merged
