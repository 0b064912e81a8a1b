"""Runs a script in a subprocess: under another Python, or because what it loads can hang or crash."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from provision.standalone import launcher
from provision.utils.process import ProcessResult, run_process

STANDALONE_DIRECTORY = Path(launcher.__file__).parent


class ScriptResult(msgspec.Struct, frozen=True, kw_only=True):
    """`records` holds what the script emitted, by key; dictionaries are merged. `process.output` omits them."""

    process: ProcessResult
    records: dict[str, Any]


def run_script(
    python_argv: Sequence[str | Path],
    script: Path,
    request: Mapping[str, object],
    *,
    env: Mapping[str, str],
    cwd: Path | None = None,
    timeout: float | None = None,
    on_line: Callable[[str], None] | None = None,
    on_record: Callable[[str, Any], None] | None = None,
) -> ScriptResult:
    """Call `handle_request(request, emit_record)` of `script`, which may import its siblings by relative imports."""
    records: dict[str, Any] = {}
    output_lines = []

    def parse_line(line: str) -> None:
        if not line.startswith(launcher.RECORD_PREFIX):
            output_lines.append(f"{line}\n")
            if on_line:
                on_line(line)
            return
        with suppress(json.JSONDecodeError):  # truncated by a crash
            ((key, value),) = json.loads(line.removeprefix(launcher.RECORD_PREFIX)).items()
            records[key] = records[key] | value if key in records else value
            if on_record:
                on_record(key, value)

    with tempfile.TemporaryDirectory() as temp_directory:
        request_path = Path(temp_directory, "request.json")
        request_path.write_text(json.dumps(request, default=str))
        source = Path(launcher.__file__).read_text("utf-8")
        root = STANDALONE_DIRECTORY if script.is_relative_to(STANDALONE_DIRECTORY) else script.parent
        module = ".".join(script.relative_to(root).with_suffix("").parts)
        argv = [*python_argv, "-u", "-c", source, root, module, request_path]
        result = run_process(argv, env=env, cwd=cwd, timeout=timeout, on_line=parse_line)
    return ScriptResult(process=msgspec.structs.replace(result, output="".join(output_lines)), records=records)
