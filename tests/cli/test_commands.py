"""The command's output, exit statuses and start-up."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from inline_snapshot import snapshot

from provision import api
from provision.cli.app import COMMANDS, run_app
from tests.support.fake_stack import PYTHON

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    assert run_app([*command.split(), "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"Usage: provision {command}")


def test_public_api_names():
    assert all(hasattr(api, name) for name in api.__all__)
    assert api.__all__ == snapshot(
        [
            "Cause",
            "Change",
            "Check",
            "Choice",
            "Conflict",
            "ConflictError",
            "Created",
            "Diagnosis",
            "Edited",
            "Event",
            "InputError",
            "Listener",
            "LockOutcome",
            "Locked",
            "Note",
            "Notice",
            "Plan",
            "ProvisionError",
            "RefusedError",
            "Report",
            "ResourceError",
            "Step",
            "add",
            "build",
            "build_all_environments",
            "cache_info",
            "create",
            "create_from_pack",
            "doctor",
            "environment_variables",
            "explain",
            "explain_stream",
            "explain_text",
            "export",
            "format_checks",
            "format_markdown",
            "init",
            "list_builtin_names",
            "list_recipes",
            "lock",
            "pack",
            "plan",
            "prune_caches",
            "push_cache",
            "redact_secrets",
            "remove",
            "remove_dependencies",
            "run",
            "shell",
            "tree",
            "verify",
        ]
    )


def test_plan_gives_each_choice_with_its_reason(provision, tmp_path):
    (tmp_path / "provision.toml").write_text(
        '[stack]\npython = "3.11"\ntorch = "2.1.2+cu118"\n[target]\nplatforms = ["linux-64"]\ngpus = ["sm_86"]\n'
    )
    result = provision("plan")
    assert result.returncode == 0
    assert not result.stderr
    assert result.stdout == snapshot("""\
linux-64: known good
  python         3.11          the recipe names it
  cuda           11.8          torch's wheel was built with CUDA 11.8
  cuda-channel   nvidia        the default for CUDA 11.8
  compiler       gcc 11        the newest that fits: CUDA 11.8 cannot use gcc 12: nvcc accepts up to 11
  cuda-compiler  nvcc
  torch          2.1.2+cu118   the recipe names it
  torch-index    https://download.pytorch.org/whl/cu118  PyPI's wheel for linux-64 is not cu118
  gpus           8.6
  bounds         numpy<2 setuptools<70
""")
    choice = json.loads(provision("plan", "--json").stdout)["platforms"]["linux-64"]
    assert (choice["compiler"], choice["torch_index"]) == ("gcc 11", "https://download.pytorch.org/whl/cu118")


@pytest.mark.parametrize("command", ["plan", "lock", "create"])
def test_a_conflict_is_exit_1_with_its_rule_and_no_download(project, mirror, provision, command):
    project.write('[stack]\ncuda = "12.1"\ncompiler = "gcc 14"\n')
    result = provision(command, "--json")
    assert result.returncode == 1
    assert not mirror.requests
    assert os.listdir() == ["provision.toml"]
    conflict = json.loads(result.stdout)["conflicts"][0]
    assert "gcc 14" in conflict["message"]
    assert "gcc 12" in conflict["fix"]
    assert conflict["source"]


@pytest.mark.parametrize("command", ["plan", "lock", "lock --check", "create", "pack -o x", "export --format pylock"])
def test_a_bad_recipe_is_exit_2_with_file_key_and_hint(project, capsys, command):
    project.recipe.write_text("[stack]\npyton = '3.12'\n")
    assert run_app(command.split()) == 2
    captured = capsys.readouterr()
    assert captured.err.startswith("error: provision.toml: `stack.pyton`")
    assert "hint: did you mean `python`?" in captured.err
    assert not captured.out
    assert os.listdir() == ["provision.toml"]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("create --gpu rtx", "`--gpu`"),
        ("create cuda-12.80", "did you mean `cuda-12.8`?"),
        ("lock --exclude-newer soon", "not a date"),
        ("verify", "there is no environment"),
        ("run -- true", "there is no environment"),
        ("remove", "there is no environment"),
        ("creat", "No such command"),
    ],
)
def test_bad_usage_is_exit_2(project, capsys, argv, cause):
    assert run_app(argv.split()) == 2
    assert cause in capsys.readouterr().err
    assert os.listdir() == ["provision.toml"]


def test_a_traceback_needs_debug(provision):
    assert "Traceback" not in provision("plan", "missing.toml").stderr
    debugged = provision("plan", "missing.toml", "--debug")
    assert "Traceback" in debugged.stderr
    assert debugged.returncode == 2


def test_create_ends_with_what_was_installed_and_proved_and_how_to_use_it(project, provision):
    result = provision("create", "--gpu", "9.0", "--no-verify")
    assert result.stdout.splitlines()[-3:] == [
        f"Installed in .provision/env: CUDA 12.8, gcc 13, Python {PYTHON}; for GPU 9.0",
        "Proved: nothing, since no probe was compiled",
        "Use it: `provision run -- COMMAND`, `provision shell` or `. .provision/env/activate.sh`",
    ]
    assert "conda packages: done in" in result.stderr
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_bars_and_colour_unless_it_declines(project, mirror, no_color):
    mirror.fail("cuda-cccl", "throttle", seconds=0.6)
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "provision", "create", "--no-verify"]
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": no_color, "LC_ALL": "C.UTF-8"}
    with (
        subprocess.Popen(command, stdout=terminal, stderr=terminal, env=variables),
        open(controller, "rb", 0) as screen,
    ):
        os.close(terminal)
        shown = b""
        while b"Use it" not in shown:
            shown += screen.read(65536)
    assert b" MB" in shown
    assert (b"\x1b[33m" in shown) != bool(no_color)


def test_with_no_recipe_the_newest_torch_that_fits_is_chosen(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    machine("590.44", "12.0")
    assert api.plan().platforms["linux-64"].torch.startswith("2.16")
    machine("550.54", "8.6")
    assert api.plan().platforms["linux-64"].cuda.startswith("12.")
    listed = {recipe.name: recipe for recipe in api.list_recipes()}
    assert listed["cuda-12.8"].fits
    assert not listed["cuda-13.0"].fits
    assert "driver 580" in listed["cuda-13.0"].reason


def test_run_forwards_arguments_status_and_signals(project, provision):
    project.create()
    run = ["run", "--prefix", "env", "--"]
    assert provision(*run, "printf", "%s|", "a b", "--json", "--debug", "$HOME").stdout == "a b|--json|--debug|$HOME|"
    assert provision(*run, "sh", "-c", "exit 7").returncode == 7
    assert provision(*run, "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    assert provision("run", "--prefix=env", "nvcc", "--version").stdout.endswith("V12.8.93\n")
    missing = provision(*run, "no-such-program")
    assert missing.returncode == 2
    assert "no-such-program" in missing.stderr
    assert api.run(["sh", "-c", 'test "$CUDAARCHS" = 90'], prefix="env") == 0


def test_completion_offers_commands_and_recipes(provision):
    def list_completions(line):
        argv = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_PROVISION_COMPLETE": "complete_bash"}
        return provision(env=os.environ | argv).stdout.split()

    assert list_completions("provision cr") == ["create"]
    assert "cuda-12.8" in list_completions("provision create cuda-12")


@pytest.mark.parametrize(
    ("argv", "unneeded"),
    [
        ("--help", "rattler uv rich pydantic msgspec"),
        ("plan", "rattler uv rich requests"),
        ("lock --check", "rattler uv rich requests"),
        ("create --no-verify --prefix env", "rattler uv rich requests"),
        ("run --prefix env -- true", "typer msgspec"),
    ],
)
def test_quick_commands_load_nothing_heavy(project, provision, argv, unneeded):
    project.create()
    result = provision(*argv.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "provision" in loaded
    assert not loaded & set(unneeded.split())


def test_the_library_plans_and_explains_without_rattler_or_uv(project):
    script = "import sys; sys.modules.update(rattler=None, uv=None)\nfrom provision import api\n"
    script += "assert api.plan().ok and api.explain('provision.toml') == () and api.doctor"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.real
def test_an_installed_wheel_works_outside_the_checkout(tmp_path, real_variables):
    def run_uv(*argv):
        subprocess.run([sys.executable, "-m", "uv", "-q", *argv], check=True, env=real_variables)

    run_uv("build", "--out-dir", tmp_path, ROOT)  # by way of the sdist
    run_uv("venv", "--python", sys.executable, tmp_path / "venv")
    run_uv("pip", "install", "--python", tmp_path / "venv", *tmp_path.glob("*.whl"))
    command = [tmp_path / "venv/bin/provision", "create", "cuda-12.8", "--gpu", "9.0", "--locked", "--json"]
    created = json.loads(subprocess.check_output(command, cwd=tmp_path, env=real_variables))
    assert created["ok"]
    assert len(created["checks"]) == 5


def test_a_command_with_text_values_does_not_load_pydantic(provision, tmp_path):
    (tmp_path / "provision.toml").write_text('[stack]\ncuda = "12.8"\n[target]\ngpus = ["9.0"]\n')
    result = provision("plan", "provision.toml", "--gpu", "8.6", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.returncode, "typer" in result.stderr, "pydantic" in result.stderr) == (0, True, False)
