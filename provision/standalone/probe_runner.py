#!/usr/bin/env python3
"""Runs the compiled probes beside this file on every GPU: `python3 run.py [--json]`.

It needs Python 3.7 or later and the driver, and nothing else. The exit status is 0 only if probes ran and all passed.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Dict, List, Optional, Tuple

Json = Dict[str, Any]
MANIFEST = "manifest.json"
TIMEOUT = 300
_STATUS_DENIED = 126  # as a shell reports a file that it may not execute
_STUB, _NO_DEVICE = 34, 100
_MISSING_LIBRARY = re.compile(r"(lib[\w.+-]+): cannot open shared object file")
_DRIVER_LIBRARIES = ("libcuda.so", "libnvidia-")


def find_gpus() -> Tuple[List[Json], Optional[str], bool]:
    """Return the GPUs in CUDA's order; else the reason why there are none, and whether that is a failure."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return [], "there is no NVIDIA driver", False
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _STUB:
        return [], "`libcuda.so.1` is a stub, not the driver's", False
    if status == _NO_DEVICE or (status == 0 and count.value == 0):
        return [], "the driver shows no GPU", False
    if status:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        return [], f"the driver does not start: {(text.value or b'error').decode()} ({status})", True
    gpus = []
    for index in range(count.value):
        device, major, minor, mode = (ctypes.c_int() for _ in range(4))
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
        driver.cuDeviceGetAttribute(ctypes.byref(mode), 20, device)
        gpu = {"index": index, "name": name.value.decode(), "exclusive": mode.value != 0}
        gpus.append(dict(gpu, architecture=f"{major.value}.{minor.value}"))
    return gpus, None, False


def run_probes(directory: str, manifest: Json) -> Json:
    """The report. `manifest` is described in `report.py`."""
    gpus, absent, fault = find_gpus()
    checks = []
    if absent and not fault and "CUDA_VISIBLE_DEVICES" in os.environ and manifest.get("gpus_present"):
        absent = "`CUDA_VISIBLE_DEVICES` hides every GPU"
    elif absent and (fault or manifest.get("gpus_present")):
        checks.append(
            _make_check("gpu", "failed", f"a GPU is present, but {absent}", "run `provision doctor`", "gpu-unusable")
        )
        absent = "no GPU is usable"
    compatible_gpus = [gpu for gpu in gpus if gpu["architecture"] in manifest["runs_on"]]
    for gpu in gpus:
        if gpu not in compatible_gpus:
            detail = (
                f"{_format_gpu(gpu)} does not fit: the probes were built for {', '.join(manifest['architectures'])}"
            )
            checks.append(
                _make_check(
                    f"gpu {gpu['index']}",
                    "skipped",
                    detail,
                    f"create with `--gpu {gpu['architecture']}`",
                    "gpu-not-targeted",
                )
            )
    skip_reason = absent or "no GPU here fits"
    at_once = 1 if any(gpu["exclusive"] for gpu in compatible_gpus) else 4
    # Libraries write logs in their working directory.
    with tempfile.TemporaryDirectory() as temp_directory, ThreadPoolExecutor(at_once) as pool:
        ran = list(
            pool.map(
                lambda probe: _run_probe(probe, directory, temp_directory, compatible_gpus, skip_reason, manifest),
                manifest["probes"],
            )
        )
    checks = [*manifest.get("checks", ()), *checks, *ran]
    return {
        "ok": all(check["status"] != "failed" for check in checks),
        "ran_on_gpu": any(check["status"] == "passed" for check in ran),
        "checks": checks,
    }


def _run_probe(
    probe: Json, directory: str, temp_directory: str, gpus: List[Json], skip_reason: str, manifest: Json
) -> Json:
    name, command = probe["name"], [os.path.join(directory, probe["file"])]
    if probe.get("failure"):
        return _make_check(name, "failed", *probe["failure"])
    if probe.get("script"):
        command = [*(manifest.get("python") or [sys.executable]), os.path.join(directory, probe["script"]), *command]
        requirement = _find_missing_requirement(probe["needs"]) if manifest.get("carried") else None
        if requirement:
            return _make_not_run_check(name, f"it needs {requirement}")
    for gpu in gpus or [{"index": "--load"}]:
        status, output = _run_command([*command, str(gpu["index"])], temp_directory)
        missing = _MISSING_LIBRARY.search(output)
        if (
            status
            and missing
            and (manifest.get("carried") or (not gpus and missing.group(1).startswith(_DRIVER_LIBRARIES)))
        ):
            return _make_not_run_check(name, f"`{missing.group(1)}` is not on this machine's library path")
        if status:
            last = output.strip().rpartition("\n")[2] or f"it ended with status {status}"
            failed = _make_check(
                name, "failed", f"on {_format_gpu(gpu)}: {last}" if gpus else f"it does not start: {last}"
            )
            return dict(failed, output=output[-4000:], code="execution-denied" if status == _STATUS_DENIED else None)
    if not gpus:
        return _make_not_run_check(name, skip_reason)
    return _make_check(name, "passed", f"right on {', '.join(map(_format_gpu, gpus))}", code="ran-on-gpu")


def _find_missing_requirement(needs: Dict[str, str]) -> Optional[str]:
    """Describe the requirement of a Python probe that this interpreter does not meet."""
    if "python" in needs and needs["python"] != "{}.{}".format(*sys.version_info):
        return f"Python {needs['python']}"
    if "torch" in needs:
        query_code = "import torch; print(torch.__version__.partition('+')[0], torch.version.cuda)"
        if needs["torch"] not in _run_command([sys.executable, "-c", query_code], None)[1].splitlines():
            return "torch {} with CUDA {}".format(*needs["torch"].split())
    return None


def _run_command(command: List[str], cwd: Optional[str]) -> Tuple[int, str]:
    try:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=cwd, timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        return 1, f"it did not finish in {TIMEOUT} s"
    except OSError as error:
        return _STATUS_DENIED if isinstance(error, PermissionError) else 1, f"{command[0]}: {error.strerror}"
    return result.returncode, result.stdout.decode(errors="replace")


def _format_gpu(gpu: Json) -> str:
    return f"GPU {gpu['index']} ({gpu['name']}, {gpu['architecture']})"


def _make_check(name: str, status: str, detail: str, fix: Optional[str] = None, code: Optional[str] = None) -> Json:
    return {"name": name, "status": status, "detail": detail, "fix": fix, "code": code}


def _make_not_run_check(name: str, reason: str) -> Json:
    return _make_check(name, "skipped", f"compiled, not run: {reason}", code="compiled-not-run")


def format_checks(checks: List[Json]) -> List[str]:
    width, lines = max((len(check["name"]) for check in checks), default=0), []
    indent = "\n" + " " * (width + 11)
    for check in checks:
        fix = f"\nfix: {check['fix']}" if check["fix"] else ""
        lines.append(f"{check['status']:7}  {check['name']:{width}}  " + (check["detail"] + fix).replace("\n", indent))
    return lines


def handle_request(request: Json, emit_record: Callable[[str, object], None]) -> None:
    emit_record("report", run_directory(request["directory"]))


def run_directory(directory: str) -> Json:
    with open(os.path.join(directory, MANIFEST), encoding="utf-8") as file:
        manifest = json.load(file)
    for probe in manifest["probes"]:  # a copy by zip or over the web loses the permission
        path = os.path.join(directory, probe["file"])
        if os.path.exists(path) and not os.access(path, os.X_OK):
            os.chmod(path, 0o755)
    return run_probes(directory, manifest)


def main(arguments: List[str]) -> int:
    report = run_directory(os.path.dirname(os.path.abspath(__file__)))
    print(json.dumps(report) if "--json" in arguments else "\n".join(format_checks(report["checks"])))
    return 0 if report["ok"] and report["ran_on_gpu"] else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
