"""A recipe draft and its rendering as commented TOML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import tomlkit
from tomlkit.items import Array, Item

from provision.recipe.model import Recipe
from provision.recipe.parse import parse_recipe
from provision.utils.redact import redact_secrets

Action = Literal["moved", "changed", "dropped", "check"]

# For each key: its comment, and the value shown while it is commented out.
_KEYS: dict[str, dict[str, tuple[str, object]]] = {
    "stack": {
        "python": ('"3.12" means 3.12.x; ranges such as ">=3.10,<3.13" work', "3.12"),
        "cuda": ("the toolkit: nvcc, headers and libraries", "12.8"),
        "torch": ('"*" for any; leave it out for an environment without torch', "*"),
        "compiler": ("the host compiler: gcc, clang or msvc", "gcc 13"),
        "cuda-libraries": ("besides those that torch's headers need", ["cudnn"]),
    },
    "target": {
        "platforms": ("any of linux-64, linux-aarch64 and win-64", ["linux-64"]),
        "gpus": ("the architectures to compile for; fewer build faster", ["8.6", "9.0"]),
        "driver": ("the oldest driver that it must run on", "550.54"),
    },
    "dependencies": {
        "conda": ("from conda-forge", ["cmake >=3.28"]),
        "pypi": ("from PyPI", ["numpy"]),
        "find-links": ("pages and directories of wheels", ["wheels"]),
        "overrides": ("these replace what other packages require", ["transformers<5"]),
        "exclude-newer": ("ignore PyPI files uploaded after this day", "2024-08-12"),
        "channels": ("more conda channels", ["bioconda"]),
        "indexes": ("", {"corp": {"url": "https://example.org/simple", "packages": ["inhouse"]}}),
    },
    "verify": {"imports": ("modules that must import from this directory", ["models"])},
}
_EXTENSION_EXAMPLES = ('torch-scatter = "2.1.2"', 'mine = { path = ".", editable = true }')
_WIDTH = 45


class Note(msgspec.Struct, frozen=True, kw_only=True):
    """How one imported entry was translated. `check` means that the user must review it."""

    action: Action
    entry: str
    detail: str


@dataclass
class RecipeDraft:
    """The tables hold TOML's own keys and values."""

    stack: dict[str, Any] = field(default_factory=dict)
    target: dict[str, Any] = field(default_factory=dict)
    dependencies: dict[str, Any] = field(default_factory=dict)
    extensions: dict[str, dict[str, Any]] = field(default_factory=dict)
    verify: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)  # key -> the origin of its value
    notes: list[Note] = field(default_factory=list)

    def add_note(self, action: Action, entry: str, detail: str) -> None:
        self.notes.append(Note(action=action, entry=redact_secrets(entry), detail=redact_secrets(detail)))

    def set_stack_key(self, key: str, value: str, reason: str) -> None:
        if (previous := self.stack.get(key)) != value:
            self.add_note("changed", f'{key} = "{previous}"' if previous else key, f"to `{value}`: {reason}")
            self.stack[key], self.comments[key] = value, reason

    def add_dependency(self, key: str, item: str) -> None:
        if item not in (items := self.dependencies.setdefault(key, [])):
            items.append(item)

    def build_recipe(self, path: Path) -> Recipe:
        return parse_recipe(self.render_text(), path)

    def render_text(self) -> str:
        document = tomlkit.document()
        document.add(tomlkit.comment("Every key is optional: what is left open is chosen to fit the rest."))
        document.add(
            tomlkit.comment("`provision plan` shows the choice, and `provision create` makes the environment.")
        )
        document.add(tomlkit.nl())
        for name, keys in _KEYS.items():
            table, values = tomlkit.table(), getattr(self, name)
            for key, (comment, example) in keys.items():
                item = convert_value(values.get(key) or example, key)
                if text := (values.get(key) and self.comments.get(key)) or comment:
                    item.comment(" ".join(re.sub(r"[\x00-\x1f\x7f]", " ", redact_secrets(text)).split()))
                if values.get(key):
                    table.add(key, item)
                else:
                    table.add(tomlkit.comment(tomlkit.dumps({key: item}).strip()))
            document.add(name, table)
        extensions = tomlkit.table()
        extensions.comment("built from source against this stack")
        for name, source in self.extensions.items():
            extensions[name] = convert_value(source["version"] if source.keys() == {"version"} else source)
        for example in () if self.extensions else _EXTENSION_EXAMPLES:
            extensions.add(tomlkit.comment(example))
        return tomlkit.dumps(document.add("extensions", extensions))


def convert_value(value: Any, key: str = "") -> Item:
    """Tables are inline. The list of a `key` is split over lines when it is long."""
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({name: convert_value(item) for name, item in value.items()})
        return table
    item: Item = tomlkit.item(value)
    if key and isinstance(item, Array) and len(key + item.as_string()) > _WIDTH:
        item.multiline(True)
    return item
