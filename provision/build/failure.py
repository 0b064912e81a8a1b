"""Summarizes the output of a failed build."""

import os
import re
from pathlib import Path

from provision.build.request import BuildRequest
from provision.fetch.git import find_empty_submodules, find_repository_root
from provision.utils.errors import ProvisionError, RefusedError, ResourceError
from provision.utils.process import ProcessResult

MAX_LINE_WIDTH = 400
_OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated program|died due to signal 9|(^|\d )Killed\b|\[code=137\]|virtual memory exhausted"
    r"|cc1(plus)?: out of memory|LLVM ERROR: out of memory|[Cc]atastrophic error: out of memory"
    r"|terminated with signal 9|error C1060",
    re.MULTILINE,
)
_TOOL_ERROR = re.compile(
    r"[:)] ?(fatal |catastrophic )?error( #?[\w-]+)? ?:|^(nvcc|ptxas|nvlink) .*(fatal|error) +:|undefined reference to"
    r"|ld: cannot find|multiple definition of|^CMake Error|^ninja: error"
)
_EXCEPTION = re.compile(r"^(\w+\.)*\w*(Error|Exception|Exit)\b|^error: ")
_CONTEXT = re.compile(r"\s+\S")


def is_out_of_memory(result: ProcessResult) -> bool:
    return result.status == -9 or bool(_OUT_OF_MEMORY.search(result.output))


def extract_first_error(output: str) -> list[str]:
    """The first compiler or linker error with its source excerpt, else the Python exception."""
    lines = [line for line in output.splitlines() if line.strip()]
    for number, line in enumerate(lines):
        if _TOOL_ERROR.search(line) and not re.search(r": (warning|note)\b", line.partition("error:")[0]):
            following = lines[number + 1 : number + 3]
            return [line, *following[: next((i for i, text in enumerate(following) if not _CONTEXT.match(text)), 2)]]
    if failed := [number for number, line in enumerate(lines) if line.startswith("FAILED: ")]:  # then its command
        return [
            line for line in lines[failed[0] + 2 : failed[0] + 5] if not line.startswith(("ninja: ", "[", "error: a"))
        ]
    return [line for line in lines if _EXCEPTION.match(line)][-1:] or lines[-5:]


def make_build_error(request: BuildRequest, result: ProcessResult, directory: Path, log: Path) -> ProvisionError:
    shown = f"{request.checkout}{os.sep}" if request.checkout else ""
    lines = [
        line.replace(f"{directory}{os.sep}", shown)[:MAX_LINE_WIDTH] for line in extract_first_error(result.output)
    ]
    message = "\n  ".join([f"`{request.name}` did not build:", *lines, f"full log: {log}"])
    if "No space left on device" in result.output:
        return ResourceError(message, "free some disk space, for example with `provision cache prune`")
    if is_out_of_memory(result):
        return RefusedError(message, "even one compiler at a time ran out of memory: free some, or add swap")
    lacks_a_file = re.search(
        "No such file|missing and no known rule|cannot open source|does not (exist|contain)|submodule", result.output
    )
    if (
        lacks_a_file
        and request.checkout
        and (empty := find_empty_submodules(find_repository_root(request.checkout) or request.checkout))
    ):
        return RefusedError(message, f"submodule `{empty[0]}` is empty: run `git submodule update --init --recursive`")
    if missing := re.search(r"^ModuleNotFoundError: No module named '(\w+)", result.output, re.MULTILINE):
        if missing[1] == "torch":
            return RefusedError(message, "it needs torch: set `torch` under `[stack]`")
        return RefusedError(
            message, format_dependency_hint(f"the package that provides `{missing[1]}`", "build-requires")
        )
    return RefusedError(message, suggest_fix(result.output))


def suggest_fix(output: str) -> str | None:
    from provision.explain import explain_text

    return next((f"{cause.message.rstrip('.')}: {cause.fix}" for cause in explain_text(output)), None)


def format_dependency_hint(description: str, key: str) -> str:
    return f"add {description} to its `{key}` or to `pypi` in the recipe, and run `provision create`"
