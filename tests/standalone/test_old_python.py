"""Scripts that run under an environment's Python, on the oldest version that `plan` accepts."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import provision
from provision.compat import rules
from tests.support.interpreters import get_interpreter

OLDEST_PYTHON = rules.load_parts()["python"].versions[0]
PACKAGE_DIRECTORY = Path(provision.__file__).parent
SCRIPT_PATTERNS = ("standalone/**/*.py", "probes/sources/*.py")
SCRIPTS = [path for pattern in SCRIPT_PATTERNS for path in sorted(PACKAGE_DIRECTORY.glob(pattern))]


def run_oldest_python(*arguments):
    return subprocess.run([get_interpreter(OLDEST_PYTHON), "-B", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(PACKAGE_DIRECTORY)))
def test_script_parses(script):
    result = run_oldest_python("-c", "import ast, sys; ast.parse(open(sys.argv[1], 'rb').read())", script)
    assert result.stderr == ""


def test_bundle_runner_reports_a_failing_probe(tmp_path):
    shutil.copyfile(PACKAGE_DIRECTORY / "standalone/probe_runner.py", tmp_path / "run.py")
    (tmp_path / "probe").write_text("#!/bin/sh\necho wrong value; exit 1\n")
    manifest = {"runs_on": ["9.0"], "architectures": ["9.0"], "probes": [{"name": "kernel", "file": "probe"}]}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    result = run_oldest_python(tmp_path / "run.py", "--json")
    assert result.returncode == 1
    assert json.loads(result.stdout)["checks"][-1]["output"] == "wrong value\n"


def test_doctor_inspects_the_interpreter(provision):
    result = provision("doctor", "--json", "--python", get_interpreter(OLDEST_PYTHON))
    check = next(check for check in json.loads(result.stdout)["checks"] if check["name"] == "python")
    assert check["status"] == "passed"
    assert f"{OLDEST_PYTHON}." in check["detail"]
