"""From a recipe's TOML to its model. Every error names the file and the key."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from provision.recipe import values
from provision.recipe.merge import merge_tables, select_environment
from provision.recipe.model import Extension, Index, PlatformSpec, Recipe, StackSpec
from provision.recipe.values import InvalidValueError, ValueParser, make_choice_parser, make_list_parser
from provision.utils.architectures import sort_architectures
from provision.utils.errors import InputError, suggest_name
from provision.utils.files import MIB, parse_toml, read_text
from provision.utils.platforms import PLATFORMS
from provision.utils.versions import normalize_constraint

SIZE_LIMIT = MIB
CUDA_CHANNELS = ("conda-forge", "nvidia")
CUDA_LIBRARIES = (
    *("cublas", "cudnn", "cufft", "cufile", "cupti", "curand", "cusolver", "cusparse"),
    *("nccl", "npp", "nvjitlink", "nvjpeg", "nvml", "nvrtc", "nvshmem", "nvtx"),
)
RESERVED_INDEX_NAMES = r"pypi|pytorch(-.*)?"


def read_recipe(path: Path, *, builtin: bool = False, environment: str | None = None) -> Recipe:
    return parse_recipe(read_text(path, SIZE_LIMIT), path, builtin=builtin, environment=environment)


def parse_recipe(text: str, path: Path, *, builtin: bool = False, environment: str | None = None) -> Recipe:
    try:
        raw_document = parse_toml(text, path, get_syntax_hint(text, "fix the TOML syntax there"))
        document = _make_table_parser(_DOCUMENT)(raw_document)
        names = tuple(document.get("environments", ()))
        if environment is not None:
            if environment not in names:
                hint = (
                    suggest_name(environment, names) if names else f"add a table `[environments.{environment}.stack]`"
                )
                raise InputError(f"`{path}` has no environment `{environment}`", hint)
            document = _make_table_parser(_DOCUMENT)(select_environment(raw_document, environment))
        return Recipe(
            path=path,
            builtin=builtin,
            variables=document.get("env", {}),
            tasks=document.get("tasks", {}),
            environment=environment,
            environment_names=names,
            description=document.get("description", ""),
            platforms=tuple(sorted(document.get("target", {}).get("platforms", ()))),
            imports=document.get("verify", {}).get("imports", ()),
            linux=_build_platform_spec(document, document.get("linux", {})),
            windows=_build_platform_spec(document, document.get("windows", {})),
        )
    except InvalidValueError as bad:
        raise InputError(f"{path}: `{bad.key}`: {bad.problem}", bad.hint) from None


def get_syntax_hint(text: str, fallback_message: str) -> str:
    """Detects look-alike characters in text that was pasted from a web page."""
    if pasted := re.search(r"(?m)^[^#\n\"]*?([\u00a0\u201c\u201d]|^```)", text):
        description = {"\u00a0": "a no-break space", "```": "a Markdown fence"}.get(pasted[1], "a curly quotation mark")
        line = text.count("\n", 0, pasted.end()) + 1
        return f"line {line} holds {description}, as text from a web page may: retype or remove it"
    return fallback_message


def parse_gpus(names: Sequence[str]) -> tuple[str, ...]:
    """The values of `--gpu`, each of which may be a list as in `TORCH_CUDA_ARCH_LIST`."""
    try:
        return sort_architectures(
            values.parse_gpu(part)
            for name in ([names] if isinstance(names, str) else names)
            for part in re.split(r"[,; ]+", name.strip())
        )
    except InvalidValueError as bad:
        raise InputError(f"`--gpu`: {bad.problem}", bad.hint) from None


def _parse_at_key(key: str, read: ValueParser[Any], value: object) -> Any:
    try:
        return read(value)
    except InvalidValueError as bad:
        raise InvalidValueError(bad.problem, bad.hint, f"{key}.{bad.key}" if bad.key else key) from None


def _make_table_parser(readers: Mapping[str, ValueParser[Any]]) -> ValueParser[dict[str, Any]]:
    def read(value: object) -> dict[str, Any]:
        for key in values.parse_table(value):
            if key not in readers:
                homes = [
                    name for name, keys in _TABLES.items() if key in keys and keys.keys() - {key} != readers.keys()
                ]
                hint = f"it belongs under `[{homes[0]}]`" if homes else suggest_name(key, list(readers))
                raise InvalidValueError("unknown key", "set it under `[target]`" if key == "platforms" else hint, key)
        return {key: _parse_at_key(key, readers[key], item) for key, item in values.parse_table(value).items()}

    return read


def _make_mapping_parser(read_name: ValueParser[str], read: ValueParser[Any]) -> ValueParser[dict[str, Any]]:
    def read_all(value: object) -> dict[str, Any]:
        parsed_values = {}
        for key, item in values.parse_table(value).items():
            name = _parse_at_key(key, read_name, key)
            if name in parsed_values:
                raise InvalidValueError("is given twice, in two spellings", "keep one", key)
            parsed_values[name] = _parse_at_key(key, read, item)
        return parsed_values

    return read_all


def _parse_variable_name(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", values.parse_string(value)):
        raise InvalidValueError("is not a variable name", "use letters, digits and `_`")
    return values.parse_string(value)


def _parse_index_name(value: object) -> str:
    if re.fullmatch(RESERVED_INDEX_NAMES, name := values.parse_package_name(value)):
        raise InvalidValueError("is the name of a built-in index", "choose another name")
    return name


def _parse_index(value: object) -> Index:
    fields = _make_table_parser(
        {"url": values.parse_index_url, "packages": make_list_parser(values.parse_package_name)}
    )(value)
    if not (fields.get("url") and fields.get("packages")):
        raise InvalidValueError("needs `url` and `packages`", 'write `{ url = "https://...", packages = ["name"] }`')
    return Index(url=fields["url"], packages=tuple(sorted(fields["packages"])))


def _parse_release(value: object) -> str:
    """An extension's version. Unlike a stack's, it may be something like `2.7.4.post1`."""
    if re.fullmatch(
        r"[0-9][0-9.]*(a|b|rc|\.post|\.dev)[0-9]+", exact := values.parse_nonempty_string(value).removeprefix("==")
    ):
        return f"=={exact}"
    return normalize_constraint(values.parse_version_constraint(value))


def _parse_git_argument(value: object) -> str:
    if (parsed_name := values.parse_nonempty_string(value).removeprefix("git+")).startswith("-") or re.search(
        r"[\r\n]", parsed_name
    ):
        raise InvalidValueError(f"`{value}` is not a git URL or revision", "write it as `git` itself takes it")
    return parsed_name


def _parse_subdirectory(value: object) -> str:
    path = PurePosixPath(values.parse_nonempty_string(value).replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise InvalidValueError(f"`{value}` leaves the source", "give a directory inside it")
    return str(path)


def _parse_extension(value: object) -> dict[str, Any]:
    fields = _make_table_parser(_EXTENSION)(value) if isinstance(value, dict) else {"version": _parse_release(value)}
    if fields.get("prebuilt") and not fields.keys() & {"git", "path"}:
        fields.setdefault("version", "")
    if len(fields.keys() & {"version", "git", "path"}) != 1:
        raise InvalidValueError("needs exactly one of `version`, `git` and `path`", 'for example `{ path = "." }`')
    for key, source in (("rev", "git"), ("editable", "path"), ("prebuilt", "version")):
        if key in fields and source not in fields:
            raise InvalidValueError(f"goes only with `{source}`", "remove it", key)
    if fields.get("prebuilt") and (extra := fields.keys() & {"env", "patches", "subdirectory", "build-requires"}):
        raise InvalidValueError("has no effect on a prebuilt wheel", "remove it, or remove `prebuilt`", min(extra))
    return {
        key.replace("-", "_"): tuple(sorted(item)) if key.endswith("requires") else item for key, item in fields.items()
    }


def _parse_pypi_requirement(value: object) -> str:
    parsed = values.parse_requirement(value, allow_wheel=True)
    if parsed.name == "torch" and (parsed.specifier or parsed.extras or parsed.url):
        raise InvalidValueError("torch's version is part of the stack", "set `torch` under `[stack]`")
    return str(parsed)


def _parse_override(value: object) -> str:
    if (parsed := values.parse_requirement(value)).name == "torch":
        raise InvalidValueError("torch's version is part of the stack", "set `torch` under `[stack]`")
    return str(parsed)


_EXTENSION: dict[str, ValueParser[Any]] = {
    "version": _parse_release,
    "git": _parse_git_argument,
    "rev": _parse_git_argument,
    "path": values.parse_nonempty_string,
    "subdirectory": _parse_subdirectory,
    "editable": values.parse_boolean,
    "prebuilt": values.parse_boolean,
    "env": _make_mapping_parser(_parse_variable_name, values.parse_string),
    "patches": make_list_parser(values.parse_nonempty_string),
    "requires": make_list_parser(values.normalize_requirement),
    "build-requires": make_list_parser(values.normalize_requirement),
}
_TABLES: dict[str, dict[str, ValueParser[Any]]] = {
    "stack": {
        "python": values.parse_version_constraint,
        "cuda": values.parse_version_constraint,
        "torch": values.parse_torch,
        "compiler": values.make_compiler_parser("gcc", "clang", "msvc"),
        "cuda-compiler": values.make_compiler_parser("nvcc", "clang"),
        "cuda-channel": make_choice_parser("CUDA channel", CUDA_CHANNELS),
        "cuda-libraries": make_list_parser(make_choice_parser("CUDA library", (*CUDA_LIBRARIES, "all"))),
        "projects": make_list_parser(values.normalize_requirement),
    },
    "target": {
        "gpus": make_list_parser(values.parse_target_gpu),
        "driver": values.parse_driver,
        "glibc": values.parse_glibc,
    },
    "dependencies": {
        "conda": make_list_parser(values.parse_conda_spec),
        "pypi": make_list_parser(_parse_pypi_requirement),
        "channels": make_list_parser(values.parse_channel),
        "find-links": make_list_parser(values.parse_nonempty_string),
        "overrides": make_list_parser(_parse_override),
        "exclude-newer": values.parse_date,
        "post-link": make_list_parser(values.parse_conda_name),
        "indexes": _make_mapping_parser(_parse_index_name, _parse_index),
    },
}
_PER_SYSTEM: dict[str, ValueParser[Any]] = {
    **{name: _make_table_parser(readers) for name, readers in _TABLES.items()},
    "extensions": _make_mapping_parser(values.parse_package_name, _parse_extension),
}
_PER_ENVIRONMENT: dict[str, ValueParser[Any]] = {
    **_PER_SYSTEM,
    "target": _make_table_parser(
        {**_TABLES["target"], "platforms": make_list_parser(make_choice_parser("platform", PLATFORMS))}
    ),
    "verify": _make_table_parser({"imports": make_list_parser(values.parse_module_name)}),
    "env": _make_mapping_parser(_parse_variable_name, values.parse_single_line),
    "tasks": _make_mapping_parser(values.parse_identifier, values.parse_task),
    "linux": _make_table_parser(_PER_SYSTEM),
    "windows": _make_table_parser(_PER_SYSTEM),
}
_DOCUMENT: dict[str, ValueParser[Any]] = {
    **_PER_ENVIRONMENT,
    "description": values.parse_string,
    "environments": _make_mapping_parser(values.parse_identifier, _make_table_parser(_PER_ENVIRONMENT)),
}


def _build_platform_spec(document: dict[str, Any], overrides: dict[str, Any]) -> PlatformSpec:
    merged = merge_tables(document, overrides)
    stack = {key.replace("-", "_"): value for key, value in merged.get("stack", {}).items()}
    target, dependencies = merged.get("target", {}), merged.get("dependencies", {})
    torch, variant = stack.pop("torch", (None, None))
    stack |= {key: tuple(sorted(stack.get(key, ()))) for key in ("cuda_libraries", "projects")}
    indexes: dict[str, Index] = dependencies.get("indexes", {})
    tied = [package for index in indexes.values() for package in index.packages]
    if len(tied) != len(set(tied)):
        twice = next(package for package in tied if tied.count(package) > 1)
        raise InvalidValueError(f"`{twice}` is tied to two indexes", "list it under one", "dependencies.indexes")
    return PlatformSpec(
        stack=StackSpec(**stack, torch=torch, torch_variant=variant),
        gpus=sort_architectures(gpu.removesuffix("+PTX") for gpu in target.get("gpus", ())),
        ptx=sort_architectures(gpu.removesuffix("+PTX") for gpu in target.get("gpus", ()) if gpu.endswith("+PTX")),
        glibc=target.get("glibc"),
        driver=target.get("driver"),
        conda=tuple(sorted(dependencies.get("conda", ()))),
        pypi=tuple(sorted(dependencies.get("pypi", ()))),
        channels=dependencies.get("channels", ()),  # their order is their priority
        post_link=tuple(sorted(dependencies.get("post-link", ()))),
        find_links=dependencies.get("find-links", ()),
        overrides=tuple(sorted(dependencies.get("overrides", ()))),
        exclude_newer=dependencies.get("exclude-newer"),
        indexes=indexes,
        extensions=tuple(
            Extension(name=name, **fields) for name, fields in sorted(merged.get("extensions", {}).items())
        ),
    )
