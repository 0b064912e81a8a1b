"""The script side of `host/scripts.py`: `python -c THIS_TEXT DIRECTORY MODULE REQUEST_FILE`.

It calls `handle_request(request, emit_record)` of the module. It also runs on Python 3.6, for `doctor`.
"""

import importlib
import json
import os
import sys
import types

RECORD_PREFIX = "provision-record "


def emit_record(key: str, value: object) -> None:
    """Written at once, so that a later crash does not lose it."""
    sys.stdout.flush()
    os.write(1, f"\n{RECORD_PREFIX}{json.dumps({key: value})}\n".encode())


def main() -> None:
    directory, module, request_path = sys.argv[1:]
    del sys.argv[1:]
    sys.path[:] = [path for path in sys.path if path]
    # Under a private package name, so that nothing of provision's is on the import path.
    sys.modules["_provision"] = package = types.ModuleType("_provision")
    package.__path__ = [directory]
    with open(request_path, encoding="utf-8") as file:
        request = json.load(file)
    importlib.import_module(f"_provision.{module}").handle_request(request, emit_record)


if __name__ == "__main__":
    main()
