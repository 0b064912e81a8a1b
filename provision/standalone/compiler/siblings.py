"""Lets the `.cpp` files of one build share a precompiled header, by giving them the same pruned headers."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import components
from .options import get_output
from .overlay import Request, make_request
from .sources import INCLUDE, scan_command

# Set for a build of many files. It names a temporary directory with their plans and precompiled headers.
DIRECTORY_VARIABLE = "_PROVISION_SIBLINGS"
MIN_GROUP_SIZE = 4


class Plan(NamedTuple):
    request: Request  # what the whole group names
    is_writer: bool


def describe_command(argv: Sequence[str], working_directory: Path) -> tuple[str, Request] | None:
    """The key of the files that may start with the same tokens, and the file's own request."""
    sources = scan_command(argv, working_directory)
    if not sources or not sources.torch_root or not sources.torch_headers:
        return None
    request = make_request(sources, sources.torch_root, argv)[0]
    first_include = INCLUDE.search(sources.code)
    # gcc instantiates the templates of these after the precompiled part, so each file would pay for them.
    costs = [not set(names).isdisjoint(request.components) for names in components.COSTLY_COMPONENTS]
    header = first_include[2] if first_include and first_include[1] == "<" else ""
    return json.dumps([header, sources.torch_headers, costs]), request


def write_plan(directory: Path, output: Path, plan: Plan) -> None:
    (directory / f"{output.name}.json").write_text(json.dumps(plan))


def read_plan(argv: Sequence[str]) -> Plan | None:
    directory = os.environ.get(DIRECTORY_VARIABLE, "")
    path = Path(directory, f"{os.path.basename(get_output(argv))}.json")
    if not directory or not path.exists():
        return None
    request, is_writer = json.loads(path.read_text())
    return Plan(Request(*request), is_writer)
