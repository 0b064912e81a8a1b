"""Parsers of single recipe values. Each returns the normalized form."""

import re
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from provision.recipe.model import CompilerSpec
from provision.utils.architectures import parse_architecture
from provision.utils.errors import InputError, suggest_name

if TYPE_CHECKING:
    from packaging.requirements import Requirement

type ValueParser[T] = Callable[[object], T]

_NUMBER = r"[0-9]{1,6}(\.[0-9]{1,6}){0,3}"
_NAME = r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?"
# Any minor version from 10.0 on is accepted: new GPUs appear between releases of the rule data.
_OLDER_GPUS = "3.0 3.2 3.5 3.7 5.0 5.2 5.3 6.0 6.1 6.2 7.0 7.2 7.5 8.0 8.6 8.7 8.8 8.9 9.0 9.0a"

_GLIBC_VERSIONS = ("2.17", "2.28", "2.31", "2.34", "2.35", "2.39")


class InvalidValueError(Exception):
    """Becomes an InputError once the file and the key are known."""

    def __init__(self, problem: str, hint: str, key: str = "") -> None:
        self.problem, self.hint, self.key = problem, hint, key


def parse_string(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        hint = "put it in quotes: without them TOML reads `3.10` as 3.1"
        raise InvalidValueError(f"must be a string, not the unquoted number {value}", hint)
    if not isinstance(value, str):
        raise InvalidValueError(f"must be a string, not {_describe_type(value)}", "write one value, in quotes")
    if "\0" in value:
        raise InvalidValueError("holds a NUL character", "remove it")
    return value


def parse_nonempty_string(value: object) -> str:
    if stripped := parse_string(value).strip():
        return stripped
    raise InvalidValueError("is empty", "give it a value, or leave it out")


def parse_boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidValueError(
            f"must be true or false, not {_describe_type(value)}", "write `true` or `false`, without quotes"
        )
    return value


def parse_table(value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise InvalidValueError(
            f"must be a table, not {_describe_type(value)}", "write it as `[name]` or `{ key = value }`"
        )
    return value


def make_list_parser(read: ValueParser[str]) -> ValueParser[tuple[str, ...]]:
    def read_all(value: object) -> tuple[str, ...]:
        if not isinstance(value, list):
            raise InvalidValueError(f"must be a list, not {_describe_type(value)}", 'put it in brackets: `["..."]`')
        return tuple(dict.fromkeys(map(read, value)))

    return read_all


def make_choice_parser(description: str, known: Collection[str]) -> ValueParser[str]:
    def read(value: object) -> str:
        if parse_nonempty_string(value).lower() not in known:
            raise InvalidValueError(
                f"`{value}` is not a supported {description}", suggest_name(parse_nonempty_string(value), list(known))
            )
        return parse_nonempty_string(value).lower()

    return read


def parse_version_constraint(value: object) -> str:
    """`2.9`, `*`, or a range. `2.9.*`, `2.9.x`, `=2.9` and `==2.9.*` are spellings of `2.9`."""
    constraint = parse_nonempty_string(value)
    if constraint == "*":
        return constraint
    if match := re.fullmatch(rf"(?:==?|v)?\s*({_NUMBER})(\.[*x])?", constraint):
        return match[1]
    if all(re.fullmatch(rf"\s*[<>=!~]{{1,2}}\s*{_NUMBER}(\.\*)?\s*", part) for part in constraint.split(",")):
        try:
            return str(SpecifierSet(constraint))
        except InvalidSpecifier:
            pass
    raise InvalidValueError(f"`{constraint}` is not a version", 'write it like `"12.8"`, `">=2.4,<2.8"` or `"*"`')


def parse_torch(value: object) -> tuple[str, str | None]:
    constraint, plus, variant = parse_nonempty_string(value).lower().partition("+")
    if plus and not re.fullmatch(r"cu[1-9][0-9]{1,2}|cpu", variant):
        raise InvalidValueError(f"`+{variant}` is not a CUDA variant of torch", 'write it like `"2.1.0+cu118"`')
    return parse_version_constraint(constraint or "*"), variant or None


def parse_driver(value: object) -> str:
    if not re.fullmatch(r"[1-9][0-9]{2,3}(\.[0-9]{1,3}){0,2}", parse_nonempty_string(value)):
        raise InvalidValueError(
            f"`{value}` is not a driver version", 'write it as nvidia-smi shows it, like `"550.54"`'
        )
    return parse_nonempty_string(value)


def make_compiler_parser(*families: str) -> ValueParser[CompilerSpec]:
    def read(value: object) -> CompilerSpec:
        name, number = re.findall(r"(?s)^([a-z+]*)[\s@-]*(.*)", parse_nonempty_string(value).lower())[0]
        family = make_choice_parser("compiler", families)({"g++": "gcc", "clang++": "clang"}.get(name, name or value))
        if family == "nvcc" and number:
            raise InvalidValueError("nvcc takes no version here", "nvcc's version is the toolkit's: set `cuda`")
        constraint = parse_version_constraint(number) if number else "*"
        if family == "msvc" and re.search(r"(?<![0-9.])(?!19\b)[0-9]+", constraint):
            hint = 'give the version of `cl`: toolset 14.39 is `"msvc 19.39"`'
            raise InvalidValueError(f"`{number}` is not an MSVC compiler version", hint)
        return CompilerSpec(family=family, version=constraint)

    return read


def parse_gpu(value: object) -> str:
    if parse_string(value).upper().endswith("+PTX"):
        raise InvalidValueError(f"`{value}` asks for PTX", "write `+PTX` in the recipe, in `gpus` under `[target]`")
    name = parse_architecture(parse_string(value))
    if name is None or not (name in _OLDER_GPUS.split() or re.fullmatch(r"1[0-5]\.\d[af]?", name)):
        raise InvalidValueError(
            f"`{value}` is not a GPU architecture",
            'write a compute capability such as `"8.6"` or `"sm_86"`: '
            "`nvidia-smi --query-gpu=compute_cap --format=csv` prints it",
        )
    return name


def parse_target_gpu(value: object) -> str:
    name, count = re.subn(r"(?i)\s*\+\s*PTX\s*$", "", parse_string(value))
    return parse_gpu(name) + "+PTX" * count


def parse_glibc(value: object) -> str:
    if (version := parse_nonempty_string(value)) not in _GLIBC_VERSIONS:
        hint = f"use that of a manylinux standard: {', '.join(_GLIBC_VERSIONS)}"
        raise InvalidValueError(f"`{value}` is not a glibc that wheels can be built for", hint)
    return version


def parse_identifier(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name := parse_string(value), re.ASCII):
        raise InvalidValueError("is not a valid name", "use letters, digits, `-` and `_`")
    return name


def parse_single_line(value: object) -> str:
    if re.search(r"[\x00-\x1f]", text := parse_string(value)):
        raise InvalidValueError("holds a line break, a tab or another control character", "remove it")
    return text


def parse_task(value: object) -> str:
    if "\0" in (text := parse_nonempty_string(value)):
        raise InvalidValueError("holds a NUL character", "remove it")
    return text.replace("\r\n", "\n")


def parse_package_name(value: object) -> str:
    if not re.fullmatch(_NAME, parse_nonempty_string(value), re.ASCII):
        raise InvalidValueError(f"`{value}` is not a package name", "use letters, digits, `-`, `_` and `.`")
    return re.sub(r"[-_.]+", "-", parse_nonempty_string(value)).lower()


def parse_requirement(value: object, *, allow_wheel: bool = False) -> "Requirement":
    """With `allow_wheel`, it may be the URL or the path of a wheel, with or without `NAME @`."""
    from packaging.requirements import InvalidRequirement, Requirement

    text, wheel_path = parse_nonempty_string(value), None
    pattern = r"(?:([\w.-]+(?:\[[^\]]*\])?)\s*@\s*)?((?:.*[/\\])?(\w+)-[^/\\]+\.whl(?:[?#]\S*)?)\s*(;.*)?"
    if allow_wheel and (wheel := re.fullmatch(pattern, text)):
        text, wheel_path = f"{wheel[1] or wheel[3]} {wheel[4] or ''}", wheel[2].replace("\\", "/")
    try:
        parsed = Requirement(text)
    except InvalidRequirement as error:
        reason = str(error).splitlines()[0]
        raise InvalidValueError(
            f"`{value}` is not a valid requirement: {reason}", 'write it like `"numpy>=1.26"`'
        ) from None
    if parsed.url:
        hint = "put a git URL or a directory under `[extensions]`, and a wheel's URL under `pypi`"
        raise InvalidValueError(f"`{parsed.name}` is given by a URL that cannot be used here", hint)
    # A requirement cannot hold a space.
    parsed.url = wheel_path and (wheel_path if "://" in wheel_path else wheel_path.replace("%", "%25")).replace(
        " ", "%20"
    )
    parsed.name = parse_package_name(parsed.name)
    return parsed


def normalize_requirement(value: object) -> str:
    return str(parse_requirement(value))


def parse_conda_spec(value: object) -> str:
    """`name`, `name version` or `name version build`, each with an optional `channel::`."""
    bound = r"(?:[<>]=?|[=!~]=|=)?\s*(?:[0-9][\w.+!]*\*?|\*)"
    pattern = rf"([\w./-]+::)?(\w[\w.-]*)(?:(?:\s+|(?=[<>=!~]))({bound}(?:\s*[,|]\s*{bound})*)(?:[\s=]+([\w.*+]+))?)?"
    match = re.fullmatch(pattern, parse_nonempty_string(value), re.ASCII)
    if not match:
        raise InvalidValueError(f"`{value}` is not a valid conda requirement", 'write it like `"cmake >=3.28"`')
    bounds = "".join((match[3] or "").split())
    if re.fullmatch(r"=[0-9][\w.]*", bounds):  # conda reads `=1.2` as 1.2.*
        bounds = f"{bounds[1:]}.*"
    return " ".join(filter(None, [(match[1] or "") + match[2].lower(), bounds, match[4]]))


def parse_conda_name(value: object) -> str:
    if not re.fullmatch(r"\w[\w.-]*", parse_nonempty_string(value), re.ASCII):
        raise InvalidValueError(
            f"`{value}` is not the name of a conda package", "give the name alone, without a version"
        )
    return parse_nonempty_string(value).lower()


def parse_channel(value: object) -> str:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", parse_nonempty_string(value), re.ASCII) or parse_nonempty_string(
        value
    ).startswith("t/"):
        hint = "name the channel here, and give its URL under `custom_channels` in `.condarc`"
        raise InvalidValueError(f"`{value}` is not a channel name", hint)
    return parse_nonempty_string(value)


def parse_index_url(value: object) -> str:
    if not re.fullmatch(r"(https?|file)://\S+", parse_nonempty_string(value)):
        raise InvalidValueError(f"`{value}` is not the URL of an index", 'write it like `"https://example.org/simple"`')
    return parse_nonempty_string(value)


def _describe_type(value: object) -> str:
    kinds = {
        str: "a string",
        list: "a list",
        dict: "a table",
        bool: "true or false",
        int: "a number",
        float: "a number",
    }
    return kinds.get(type(value), "a date")


def parse_cutoff_date(date: str) -> datetime:
    """A bare date includes that whole day, in UTC, so that a lock does not depend on where it is made."""
    try:
        parsed = datetime.fromisoformat(date)
    except ValueError:
        raise InputError(f"`{date}` is not a date", "write it like `2026-12-31`") from None
    end_of_day = timedelta(days=1, microseconds=-1000) if re.fullmatch(r"[\d-]{8,10}", date) else timedelta()
    return (parsed + end_of_day).replace(tzinfo=parsed.tzinfo or UTC)


def parse_date(value: object) -> str:
    """A TOML date, or a string that holds one."""
    try:
        return datetime.fromisoformat(str(value).strip()).date().isoformat()
    except ValueError:
        raise InvalidValueError(f"`{value}` is not a date", 'write it like "2024-08-12"') from None


def parse_module_name(value: object) -> str:
    if not all(map(str.isidentifier, (name := parse_nonempty_string(value)).split("."))):
        raise InvalidValueError(f"`{name}` is not a module name", "write it as in an `import` statement")
    return name
