"""Looks up a name from a log in `data/names`, which states its owner, its header or the releases that have it."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import msgspec


class NameTable(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    key: tuple[str, ...] = ("name",)  # the pattern groups whose values, joined by dots, form a key
    entries: tuple[dict[str, str], ...]  # `names` lists the keys of an entry; the rest are template fields


def find_name_fields(table_name: str, groups: Mapping[str, str]) -> Mapping[str, str] | None:
    """The template fields for the name in `groups`, or None if the table lacks it. A lowercase key matches any case."""
    key = ".".join(groups[group] for group in load_name_table(table_name).key if group in groups)
    index = _build_index(table_name)
    return index.get(key, index.get(key.lower()))


@cache
def load_name_table(table_name: str) -> NameTable:
    path = Path(__file__).parent / "data" / "names" / f"{table_name}.toml"
    return msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8")), NameTable)


@cache
def _build_index(table_name: str) -> dict[str, Mapping[str, str]]:
    return {name: entry for entry in load_name_table(table_name).entries for name in entry["names"].split()}
