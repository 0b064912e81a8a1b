"""Users' files in the encodings and syntax versions that their tools write."""

import sys
from pathlib import Path
from subprocess import run

import pytest

from provision import api
from provision.recipe.parse import read_recipe
from provision.utils.errors import InputError

RECIPE = Path("provision.toml")
SAMPLES = {
    "requirements.txt": "# {comment}\ntorch==2.1.0+cu118  # {comment}\ntqdm\n",
    "environment.yml": "name: {comment}\ndependencies:\n  - python=3.10  # {comment}\n  - pip:\n    - tqdm\n",
    "pyproject.toml": '# {comment}\n[project]\ndescription = "{comment}."\ndependencies = ["tqdm"]\n',
}


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def import_bytes(name, data):
    RECIPE.unlink(missing_ok=True)
    Path(name).write_bytes(data)
    api.init(name, offline=True)
    return RECIPE.read_text("utf-8")


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encoding_does_not_change_the_recipe(name, encoding):
    text = SAMPLES[name].format(comment="Jos\u00e9\u2019s list\u2026 numpy")
    assert import_bytes(name, text.replace("\n", "\r\n").encode(encoding)) == import_bytes(name, text.encode())


def test_shift_jis_comment_does_not_continue_its_line():
    text = "numpy  # \u8868\ntqdm\n"  # the second byte of U+8868 is a backslash
    assert import_bytes("requirements.txt", text.encode("shift_jis")) == import_bytes("requirements.txt", text.encode())


@pytest.mark.parametrize(
    "data", ["-e ./caf\u00e9\r\n".encode("utf-16"), b"# \xe9\n" + "-e ./caf\u00e9\n".encode()], ids=["utf-16", "mixed"]
)
def test_non_ascii_path_is_preserved(data):
    assert 'path = "caf\u00e9"' in import_bytes("requirements.txt", data)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "tqdm\n-e ./caf\u00e9\n"),
        ("requirements.txt", "tqdm\n-r caf\u00e9.txt\n"),
        ("environment.yml", "channels: [caf\u00e9]\ndependencies: [tqdm]\n"),
        ("pyproject.toml", '[project]\ndependencies = ["a"]\n[tool.uv.sources]\na = { path = "caf\u00e9" }\n'),
        ("pyproject.toml", '[project]\ndependencies = ["a"]\n[tool.uv]\nfind-links = ["caf\u00e9"]\n'),
    ],
)
def test_value_in_a_legacy_code_page_is_rejected(name, text):
    with pytest.raises(InputError, match="is not UTF-8"):
        import_bytes(name, text.encode("cp1252"))
    assert not RECIPE.exists()


def test_utf_16_appended_to_utf_8_is_rejected():
    with pytest.raises(InputError, match=r"line 2 .* encoding"):
        import_bytes("requirements.txt", b"numpy\r\n" + "tqdm\r\n".encode("utf-16-le"))


def test_utf_8_does_not_import_the_detector():
    Path("requirements.txt").write_text("# caf\u00e9\ntqdm\n", "utf-8")
    script = "import sys; from provision import api; api.init('requirements.txt', offline=True); print(*sys.modules)"
    result = run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "charset_normalizer" not in result.stdout.split()


def test_recipe_accepts_toml_1_1():
    RECIPE.write_text('[stack]\ncuda = "12.8"\n[extensions]\nops = { path = "ops", env = { COLOR = "\\u001bA" } }\n')
    expected = read_recipe(RECIPE)
    extension = 'ops = {\n  path = "ops",  # comment\n  env = { COLOR = "\\e\\x41", },\n}\n'
    RECIPE.write_text(f'[stack]\ncuda = "12.8"\n[extensions]\n{extension}')
    assert read_recipe(RECIPE) == expected


def test_recipe_accepts_carriage_returns():
    RECIPE.write_bytes(b'[stack]\rcuda = "12.8"\r')
    assert read_recipe(RECIPE).get_platform_spec("linux-64").stack.cuda == "12.8"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("```toml\n[project]\n```\n", "Markdown fence"), ('[project]\nname =\u00a0"a"\n', "no-break space")],
)
def test_pasted_pyproject_error_names_the_cause(text, cause):
    with pytest.raises(InputError) as error:
        import_bytes("pyproject.toml", text.encode())
    assert cause in error.value.hint
