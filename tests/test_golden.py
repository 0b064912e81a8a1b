"""What users stored with an earlier release still opens whole. tests/golden/README.md describes the files."""

import json
import re
import shutil
import tomllib

import pytest

from provision import api
from tests.golden.describe_api import describe_api
from tests.golden.workspace import COMMANDS, GOLDEN_DIRECTORY, Workspace
from tests.support.mirror import Mirror

EVERY_KEY_DIGEST = "58728154d44c83e65f9b21ce81b8561bd16b28ab36cd2493c4c292ea7f27825a"
EXTENSION_NAMES = ("released", "cloned", "local")

PROSE_KEYS = {"message", "hint", "detail", "fix", "source", "reason", "reasons", "description", "not_carried", "text"}
# Values that depend on the machine, on file sizes or on the newest known versions. Only their structure is compared.
VARIABLE_KEYS = {
    **{name: {"compiler"} for name in ("create", "create-unchanged", "create-from-pack")},  # the default compiler
    "cache-info": {"size", "shared", "path"},
    "doctor": {"exit_status", "ok", "ran_on_gpu", "status", "host", "machine", "toolkits", "compilers", "python"},
    "init": {"exit_status", "ok", "platforms"},
    "list": {"fits", "locked", "platforms"},
    "lock": {"after"},  # the default compiler
    "pack": {"size"},
    "plan": {"cuda_flags"},
    "plan-conflict": {"architectures"},
}


def read_golden_json(name):
    return json.loads((GOLDEN_DIRECTORY / name).read_bytes())


def find_differences(expected, actual, variable_keys=frozenset(), path="", compare_values=True):
    """Yield each part of `expected` that `actual` lacks or changes. `actual` may have more keys and more records."""
    if not compare_values and None in (expected, actual):
        return
    if type(expected) is not type(actual):
        yield f"{path}: expected {expected!r}, got {actual!r}"
    elif isinstance(expected, dict):
        for key, value in expected.items():
            if key in actual:
                is_stable = compare_values and key not in variable_keys
                yield from find_differences(value, actual[key], variable_keys, f"{path}.{key}", is_stable)
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(expected, list) and expected and isinstance(expected[0], dict):
        for index, record in enumerate(expected):
            candidates = [
                list(find_differences(record, other, variable_keys, f"{path}[{index}]", compare_values))
                for other in actual
            ]
            yield from min(candidates, key=len, default=[f"{path} is empty"] if compare_values else [])
    elif compare_values and expected != actual:
        yield f"{path}: expected {expected!r}, got {actual!r}"


def run_successfully(workspace, *arguments):
    result = workspace.run_provision(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def evaluate_in_environment(workspace, expression):
    code = f"import six, {', '.join(EXTENSION_NAMES)}; print({expression})"
    return run_successfully(workspace, "run", "--", "python", "-I", "-c", code).strip()


def assert_extensions_import(workspace):
    assert evaluate_in_environment(workspace, "released.VALUE, cloned.VALUE, local.VALUE") == "1 2 3"


def get_check_statuses(workspace):
    """Probes are left out: the stand-in nvcc compiles nothing."""
    checks = workspace.run_json_command("verify")["output"]["checks"]
    statuses = {check["name"]: check["status"] for check in checks}
    return [statuses[name] for name in ("files", *(f"extension {name}" for name in EXTENSION_NAMES))]


@pytest.fixture
def workspace(tmp_path, empty_mirror):
    return Workspace(tmp_path, empty_mirror)


@pytest.fixture
def installed_workspace(workspace):
    workspace.copy_golden_files("provision.lock")
    workspace.restore_environment()
    return workspace


@pytest.fixture(scope="module")
def command_results(tmp_path_factory):
    with Mirror() as mirror:
        workspace = Workspace(tmp_path_factory.mktemp("commands"), mirror)
        results = {name: workspace.run_json_command(name) for name in COMMANDS}
    return results | {path.name: path.read_bytes() for path in workspace.project.glob("*.lock")}


def test_recipe_digest_is_unchanged(command_results):
    assert tomllib.loads(command_results["every-key.lock"].decode())["recipe_digest"] == EVERY_KEY_DIGEST


@pytest.mark.parametrize("name", ["provision.lock", "every-key.lock"])
def test_new_lock_equals_released_lock(command_results, name):
    def mask_compiler(content):
        """Where a recipe leaves it open, the default compiler is no longer that of the release."""
        return re.sub(rb"(?s)\n[^\n]*(g(cc|xx)_impl[^\n]*\n.*?\n\n|stack.compiler\].*?\n\n)", b"", content)

    expected = (GOLDEN_DIRECTORY / name).read_bytes()
    is_compiler_open = name == "provision.lock"
    assert command_results[name] == expected or (
        is_compiler_open and mask_compiler(command_results[name]) == mask_compiler(expected)
    )


def test_released_locks_are_current_without_network(workspace):
    workspace.copy_golden_files("provision.lock", "every-key.lock")
    result = api.lock(workspace.project / "provision.toml", workspace.project / "every-key.toml", check=True)
    assert [lock.status for lock in result.locks] == ["current", "current"]
    assert workspace.mirror.requests == []


def test_released_lock_is_rewritten_byte_for_byte(workspace):
    lock_path, expected = workspace.project / "every-key.lock", (GOLDEN_DIRECTORY / "every-key.lock").read_bytes()
    # A stale digest forces a rewrite from the pins that were read.
    lock_path.write_bytes(expected.replace(EVERY_KEY_DIGEST.encode(), b"0" * 64))
    run_successfully(workspace, "lock", "every-key.toml")
    assert lock_path.read_bytes() == expected


def test_released_pack_installs_without_sources_or_network(workspace):
    shutil.rmtree(workspace.project)
    workspace.project.mkdir()
    run_successfully(workspace, "create", "--from-pack", GOLDEN_DIRECTORY / "provision.pack", "--no-verify")
    assert_extensions_import(workspace)
    assert get_check_statuses(workspace) == ["passed"] * 4
    assert workspace.mirror.requests == []


def test_released_environment_runs_verifies_and_is_removed(installed_workspace):
    assert_extensions_import(installed_workspace)
    cuda_home = run_successfully(installed_workspace, "run", "--", "printenv", "CUDA_HOME").strip()
    assert cuda_home == str(installed_workspace.prefix / "cuda")
    assert get_check_statuses(installed_workspace) == ["passed"] * 4
    run_successfully(installed_workspace, "remove")
    assert not installed_workspace.prefix.exists()
    assert installed_workspace.mirror.requests == []


def test_released_environment_reports_a_modified_file(installed_workspace):
    (installed_workspace.prefix / "cuda/include/cuda.h").write_text("modified")
    assert get_check_statuses(installed_workspace)[0] == "failed"


def test_released_environment_remembers_its_recipe_and_gpus(installed_workspace):
    arguments = ("create", "--locked", "--no-verify", "--json", "--prefix", installed_workspace.prefix)
    result = installed_workspace.run_provision(*arguments, cwd=installed_workspace.root)
    assert result.returncode == 0, result.stderr
    created = json.loads(result.stdout)
    assert created["gpus"] == ["9.0"]
    assert sorted(created["extensions"]) == sorted(EXTENSION_NAMES)
    assert installed_workspace.mirror.get_requested_paths(r"\.(conda|whl)$") == []


def test_released_environment_is_updated_in_place(installed_workspace):
    recipe_path = installed_workspace.project / "provision.toml"
    recipe_path.write_text(recipe_path.read_text().replace("six<1.17", "six>=1.17"))
    run_successfully(installed_workspace, "create", "--no-verify")
    # The cache is empty, so a rebuild would have downloaded the conda packages.
    assert installed_workspace.mirror.get_requested_paths(r"\.conda$") == []
    assert evaluate_in_environment(installed_workspace, "six.__version__") == "1.17.0"
    assert get_check_statuses(installed_workspace) == ["passed"] * 4
    run_successfully(installed_workspace, "remove")
    assert not installed_workspace.prefix.exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_json_keeps_released_keys_and_values(command_results, name):
    variable_keys = PROSE_KEYS | VARIABLE_KEYS.get(name, set())
    assert list(find_differences(read_golden_json(f"json/{name}.json"), command_results[name], variable_keys)) == []


def test_api_keeps_released_names_parameters_and_fields():
    expected, actual = read_golden_json("api.json"), describe_api()
    # The release documented `explain(path)`, although its code named the parameter `log`.
    expected["explain"]["parameters"] = {"path": {"position": 0}}
    assert list(find_differences(expected, actual)) == []
    new_required_parameters = [
        f"{name}({parameter})"
        for name, description in expected.items()
        for parameter, details in actual[name].get("parameters", {}).items()
        if parameter not in description["parameters"] and "default" not in details
    ]
    assert new_required_parameters == []


def test_api_errors_keep_released_attributes(workspace):
    with pytest.raises(api.ConflictError) as raised:
        api.lock(workspace.project / "conflict.toml", offline=True)
    assert [conflict.kind for conflict in raised.value.conflicts] == ["gcc-too-new"]
    assert raised.value.conflicts[0].message in raised.value.message
    assert raised.value.conflicts[0].fix in raised.value.hint


@pytest.mark.parametrize(
    "actual",
    [
        {"checks": [{"name": "files", "detail": "x"}]},
        {"ok": 1, "checks": [{"name": "files", "detail": "x"}]},
        {"ok": True, "checks": []},
        {"ok": True, "checks": [{"name": "renamed", "detail": "x"}]},
        {"ok": True, "checks": [{"name": "files"}]},
    ],
)
def test_comparison_detects_incompatible_json(actual):
    assert list(find_differences({"ok": True, "checks": [{"name": "files", "detail": "x"}]}, actual, PROSE_KEYS))
