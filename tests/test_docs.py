"""The manual's commands, recipes, programs and links are real."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from provision.cli.app import build_app
from provision.recipe.parse import parse_recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_code_blocks(*languages):
    pattern = rf"^```(?:{'|'.join(languages)})\n(.*?)^```"
    return [text for page in PAGES for text in re.findall(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)]


def list_commands():
    lines = "\n".join(read_code_blocks("sh", "console", "yaml")).replace("\\\n", " ")
    return sorted(set(re.findall(r"(?:^|\$ |run: |entry: |\| )provision ([^#|>&;\n]*)", lines, re.MULTILINE)))


@pytest.mark.parametrize("line", list_commands())
def test_commands_parse(line):
    argv, command = shlex.split(line), typer.main.get_command(build_app())
    while argv and argv[0] in getattr(command, "commands", ()):
        command = command.commands[argv.pop(0)]
    if hasattr(command, "commands"):  # parsing one of the program's own options would carry it out
        assert argv[0] in [name for option in command.params for name in option.opts]
    else:
        assert command.make_context("provision", argv).params


@pytest.mark.parametrize("text", [text for text in read_code_blocks("toml") if "[[" not in text])
def test_recipes_parse(text):
    assert parse_recipe(text, Path("provision.toml")).compute_digest()


@pytest.mark.parametrize("text", read_code_blocks("yaml"))
def test_yaml_parses(text):
    assert isinstance(yaml.safe_load(text), dict)


def test_the_librarys_example_runs(project, capfd):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/api.md").read_text("utf-8"), re.DOTALL)
    exec(example, {})
    assert "V12.8.93" in capfd.readouterr().out


def test_the_readmes_conflict_is_what_plan_prints(provision, tmp_path):
    recipe, shown = re.search(
        r"```console\n\$ cat provision.toml\n(.*?)\$ provision plan\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL
    ).groups()
    (tmp_path / "provision.toml").write_text(recipe)
    assert provision("plan").stderr == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
