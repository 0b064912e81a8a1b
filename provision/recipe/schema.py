"""A JSON Schema of the recipe, for editors. `python -m provision.recipe.schema` prints `docs/recipe.schema.json`."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from provision.recipe.parse import CUDA_CHANNELS, CUDA_LIBRARIES
from provision.utils.platforms import PLATFORMS

Schema = dict[str, Any]


def build_recipe_schema() -> Schema:
    """It checks keys and types. The spelling of versions and requirements is left to `provision plan`."""
    tables = {name: {"$ref": f"#/definitions/{name}"} for name in ("stack", "dependencies", "extensions")}
    machines = {
        "gpus": _make_list_schema('The GPU architectures to compile for, such as "8.6", "sm_86" or "9.0+PTX".'),
        "driver": _make_string_schema('The oldest driver that it must run on, such as "550.54".'),
        "glibc": _make_string_schema('The oldest glibc that built wheels must run on, such as "2.28".'),
    }
    platforms = _make_list_schema("The platforms to lock for.", PLATFORMS)
    overrides = tables | {"target": _make_table_schema("The machines of this system.", machines)}
    environment = {
        **tables,
        "env": _make_mapping_schema("Variables that activation sets.", {"type": "string"}),
        "tasks": _make_mapping_schema("Commands for `provision run NAME`.", {"type": "string"}),
        "target": _make_table_schema("The machines that it must run on.", {"platforms": platforms, **machines}),
        "verify": _make_table_schema(
            "More checks.", {"imports": _make_list_schema("Modules that must import from the recipe's directory.")}
        ),
        "linux": _make_table_schema("Overrides and extends the other tables on Linux.", overrides),
        "windows": _make_table_schema("Overrides and extends the other tables on Windows.", overrides),
    }
    document = {
        "description": _make_string_schema("One line on what the environment is for."),
        **environment,
        "environments": _make_mapping_schema(
            "Named environments.", _make_table_schema("Overrides and extends the other tables.", environment)
        ),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "provision recipe",
        **_make_table_schema("A CUDA build environment. Every key is optional.", document),
        "definitions": {
            "stack": _build_stack_schema(),
            "dependencies": _build_dependencies_schema(),
            "extensions": _build_extensions_schema(),
        },
    }


def format_schema() -> str:
    return json.dumps(build_recipe_schema(), indent=2) + "\n"


def _build_stack_schema() -> Schema:
    keys = {
        "python": _make_string_schema('"3.12" means 3.12.x. A range such as ">=3.10,<3.13" works too.'),
        "cuda": _make_string_schema('The release of the toolkit, such as "12.8".'),
        "torch": _make_string_schema(
            '"2.9", "*" for any, or "2.1.0+cu118" to fix the variant. Leave it out for no torch.'
        ),
        "compiler": _make_string_schema(
            'The host compiler: gcc, clang or msvc, with or without a version, such as "gcc 13".'
        ),
        "cuda-compiler": _make_string_schema('"nvcc", or clang with or without a version.'),
        "cuda-channel": _make_string_schema("The conda channel of the toolkit.", CUDA_CHANNELS),
        "cuda-libraries": _make_list_schema(
            "Libraries to install besides those that torch's headers need.", (*CUDA_LIBRARIES, "all")
        ),
        "projects": _make_list_schema(
            'Projects that you will build in here, such as "pytorch3d==0.7.9". Their rules apply.'
        ),
    }
    return _make_table_schema("The parts that must fit each other. What is left open is chosen.", keys)


def _build_dependencies_schema() -> Schema:
    index = {
        "url": _make_string_schema("The URL of the index."),
        "packages": _make_list_schema("The packages that come only from it."),
    }
    keys = {
        "conda": _make_list_schema('Conda packages, such as "cmake >=3.28" or "bioconda::hmmer".'),
        "pypi": _make_list_schema("Requirements from PyPI. Those that have only an sdist are built."),
        "channels": _make_list_schema("More conda channels by name, after the stack's own."),
        "find-links": _make_list_schema("Pages and directories of wheels."),
        "overrides": _make_list_schema("Requirements that replace all others on the same package."),
        "exclude-newer": _make_string_schema('Ignore PyPI files uploaded after this day, such as "2024-08-12".'),
        "post-link": _make_list_schema("Conda packages whose post-link scripts may run."),
        "indexes": _make_mapping_schema(
            "More Python indexes, by name.", _make_table_schema("An index.", index) | {"required": list(index)}
        ),
    }
    return _make_table_schema("Other packages.", keys)


def _build_extensions_schema() -> Schema:
    release = _make_string_schema('The version of an sdist on an index: "2.1.2", a range, or "*".')
    keys = {
        "version": release,
        "git": _make_string_schema("The URL of a git repository."),
        "rev": _make_string_schema("A branch, tag or commit."),
        "path": _make_string_schema("A directory, from that of the recipe."),
        "subdirectory": _make_string_schema("The project's directory inside the source."),
        "editable": {"description": "Import the Python files from `path` itself.", "type": "boolean"},
        "env": _make_mapping_schema("Variables for the build.", {"type": "string"}),
        "prebuilt": {"description": "Install the maker's own wheel for this stack.", "type": "boolean"},
        "patches": _make_list_schema("Diffs to apply to the private copy of the source, in order."),
        "requires": _make_list_schema("Run-time requirements that the project does not declare."),
        "build-requires": _make_list_schema("Build requirements that the project does not declare."),
    }
    source = _make_table_schema("A source, with one of `version`, `git` and `path`.", keys) | {
        "anyOf": [{"oneOf": [{"required": [key]} for key in ("version", "git", "path")]}, {"required": ["prebuilt"]}],
        "dependencies": {"rev": ["git"], "editable": ["path"]},
    }
    return _make_mapping_schema("Projects that are built from source against this stack.", {"anyOf": [release, source]})


def _make_string_schema(description: str, choices: Iterable[str] = ()) -> Schema:
    return {"description": description, "type": "string"} | ({"enum": list(choices)} if choices else {})


def _make_list_schema(description: str, choices: Iterable[str] = ()) -> Schema:
    items = {"type": "string"} | ({"enum": list(choices)} if choices else {})
    return {"description": description, "type": "array", "items": items}


def _make_table_schema(description: str, keys: dict[str, Schema]) -> Schema:
    return {"description": description, "type": "object", "properties": keys, "additionalProperties": False}


def _make_mapping_schema(description: str, value: Schema) -> Schema:
    return {"description": description, "type": "object", "additionalProperties": value}


if __name__ == "__main__":
    sys.stdout.write(format_schema())
