"""Reading a recipe: its meaning, its bad input, and its JSON Schema."""

import json
import re
import tomllib
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from provision.recipe import parse
from provision.recipe.credentials import strip_credentials
from provision.recipe.find import find_recipe, get_builtin_directory
from provision.recipe.model import CompilerSpec, Extension, Index
from provision.recipe.parse import parse_gpus, parse_recipe, read_recipe
from provision.recipe.schema import build_recipe_schema, format_schema
from provision.utils.errors import InputError

DOCS = Path(__file__).parents[2] / "docs"
FULL = """
description = "Every key"
[stack]
python = "3.12"
cuda = ">=12.4,<13"
torch = "2.6.0+cu124"
compiler = "gcc 12"
cuda-compiler = "clang 19"
cuda-channel = "nvidia"
cuda-libraries = ["cudnn", "cublas"]
projects = ["PyTorch3D==0.7.9"]
[target]
platforms = ["win-64", "linux-64"]
gpus = ["9.0", "sm_86"]
driver = "550.54"
[dependencies]
conda = ["cmake>=3.28"]
pypi = ["torchvision", "NumPy < 2"]
channels = ["rapidsai", "bioconda"]
indexes = { corp = { url = "https://example.org/simple", packages = ["In_House"] } }
[extensions]
torch_scatter = "2.1.2"
lib = { git = "https://example.org/lib.git", rev = "v1.2", subdirectory = "ops", env = { FAST = "1" } }
mine = { path = ".", editable = true, requires = ["einops"], build-requires = ["cython"] }
[windows.stack]
compiler = "msvc 19.39"
[windows.target]
gpus = ["8.9"]
[linux.dependencies]
pypi = ["triton"]
"""


def make_recipe(text):
    return parse_recipe(text, Path("provision.toml"))


def test_every_key_is_read_in_one_spelling():
    full = make_recipe(FULL)
    linux, stack = full.linux, full.linux.stack
    assert (full.description, full.platforms) == ("Every key", ("linux-64", "win-64"))
    assert (stack.python, stack.cuda, stack.torch, stack.torch_variant) == ("3.12", "<13,>=12.4", "2.6.0", "cu124")
    assert stack.compiler == CompilerSpec(family="gcc", version="12")
    assert stack.cuda_compiler == CompilerSpec(family="clang", version="19")
    assert (stack.cuda_channel, stack.cuda_libraries) == ("nvidia", ("cublas", "cudnn"))
    assert stack.projects == ("pytorch3d==0.7.9",)
    assert (linux.gpus, linux.driver) == (("8.6", "9.0"), "550.54")
    assert (linux.conda, linux.channels) == (("cmake >=3.28",), ("rapidsai", "bioconda"))
    assert linux.indexes == {"corp": Index(url="https://example.org/simple", packages=("in-house",))}
    assert linux.extensions == (
        Extension(name="lib", git="https://example.org/lib.git", rev="v1.2", subdirectory="ops", env={"FAST": "1"}),
        Extension(name="mine", path=".", editable=True, requires=("einops",), build_requires=("cython",)),
        Extension(name="torch-scatter", version="==2.1.2.*"),
    )


def test_a_systems_tables_replace_values_and_gpus_and_extend_other_lists():
    full = make_recipe(FULL)
    assert (str(full.windows.stack.compiler), full.windows.gpus) == ("msvc 19.39", ("8.9",))
    assert full.windows.pypi == ("numpy<2", "torchvision")
    assert full.linux.pypi == ("numpy<2", "torchvision", "triton")


@pytest.mark.parametrize(
    ("text", "key", "hint"),
    [
        ("[stack]\npython = 3.10", "stack.python", "quotes"),
        ("[stack]\ncuda = 12", "stack.cuda", "quotes"),
        ('[stack]\ncuda = ["12.8"]', "stack.cuda", "one value"),
        ('[stack]\ncuda = "twelve"', "stack.cuda", '"12.8"'),
        ('[stack]\ncuda = ""', "stack.cuda", "leave it out"),
        ('[stack]\npyton = "3.12"', "stack.pyton", "did you mean `python`"),
        ('[stack]\ncuda_libraries = ["cudnn"]', "stack.cuda_libraries", "did you mean `cuda-libraries`"),
        ('[stak]\ncuda = "12.8"', "stak", "did you mean `stack`"),
        ('cuda = "12.8"', "cuda", "belongs under `[stack]`"),
        ('[stack]\ngpus = ["8.6"]', "stack.gpus", "belongs under `[target]`"),
        ('stack = "12.8"', "stack", "[name]"),
        ('[stack]\ntorch = "2.1+rocm5"', "stack.torch", "+cu118"),
        ('[stack]\ncompiler = "icc"', "stack.compiler", "gcc"),
        ('[stack]\ncompiler = "msvc 14.39"', "stack.compiler", "19.39"),
        ('[stack]\ncuda-compiler = "nvcc 12"', "stack.cuda-compiler", "set `cuda`"),
        ('[stack]\ncuda-libraries = ["cublass"]', "stack.cuda-libraries", "did you mean `cublas`"),
        ('[target]\ngpus = ["RTX 4090"]', "target.gpus", "compute_cap"),
        ('[target]\ngpus = ["8.5"]', "target.gpus", "compute_cap"),
        ("[target]\ngpus = [8.6]", "target.gpus", "quotes"),
        ('[target]\ngpus = "8.6"', "target.gpus", "brackets"),
        ('[target]\nplatforms = ["osx-arm64"]', "target.platforms", "linux-"),
        ('[target]\ndriver = "12.8"', "target.driver", "550.54"),
        ('[linux.target]\nplatforms = ["linux-64"]', "linux.target.platforms", "under `[target]`"),
        ("[windows.stack]\npython = 3.12", "windows.stack.python", "quotes"),
        ('[dependencies]\npypi = ["numpy=1.26"]', "dependencies.pypi", "numpy>=1.26"),
        ('[dependencies]\npypi = ["a @ https://example.org/a.zip"]', "dependencies.pypi", "[extensions]"),
        ('[dependencies]\npypi = ["torch==2.1"]', "dependencies.pypi", "[stack]"),
        ('[dependencies]\nconda = ["cmake >>3"]', "dependencies.conda", "cmake >=3.28"),
        ('[dependencies]\nchannels = ["https://example.org/c"]', "dependencies.channels", "custom_channels"),
        ('[dependencies.indexes.a]\nurl = "https://example.org"', "dependencies.indexes.a", "packages"),
        ('[dependencies.indexes.pypi]\nurl = "https://example.org"', "dependencies.indexes.pypi", "another name"),
        ('[extensions]\na = { git = "x", path = "y" }', "extensions.a", "path"),
        ('[extensions]\na = { path = ".", rev = "main" }', "extensions.a.rev", "remove"),
        ('[extensions]\na = { git = "--upload-pack=x" }', "extensions.a.git", "git"),
        ('[extensions]\na = { path = ".", subdirectory = "../b" }', "extensions.a.subdirectory", "inside"),
        ('[extensions]\na = { path = ".", env = { FAST = 1 } }', "extensions.a.env.FAST", "quotes"),
        ('[extensions]\na_b = "1"\na-b = "2"', "extensions.a-b", "keep one"),
    ],
)
def test_a_bad_value_is_refused_with_file_key_and_hint(text, key, hint):
    with pytest.raises(InputError) as refused:
        make_recipe(text)
    assert refused.value.message.startswith(f"provision.toml: `{key}`: ")
    assert hint in refused.value.hint
    assert refused.value.exit_status == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[stack]\ncuda = "12.8', "not valid TOML"),
        ("[stack]\ncuda = \u201c12.8\u201d\n".encode(), "not valid TOML.*line 2"),
        ('[stack]\ncuda = "12.8"\n'.encode("utf-16"), "line 1 is not UTF-8"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"#" * (parse.SIZE_LIMIT + 1), "limit of 1 MiB"),
    ],
    ids=["unclosed", "curly quotes", "utf-16", "nested", "large"],
)
def test_a_malformed_file_is_refused_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "provision.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_recipe(path)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ('cuda =\u00a0"12"', "no-break space"),
        ("cuda = \u201c12\u201d", "curly quotation mark"),
        ("```", "Markdown fence"),
    ],
)
def test_a_character_from_a_web_page_is_reported(line, hint):
    with pytest.raises(InputError) as refused:
        make_recipe(f'description = "a\u00a0b"\n[stack]\n{line}')
    assert refused.value.hint.startswith(f"line 3 holds a {hint}")


def test_a_file_saved_on_windows_means_the_same(tmp_path):
    (path := tmp_path / "provision.toml").write_text(FULL, "utf-8-sig", newline="\r\n")
    assert read_recipe(path).compute_digest() == make_recipe(FULL).compute_digest()


def test_the_digest_follows_the_meaning_alone():
    same = (
        FULL.replace('["9.0", "sm_86"]', '["8.6", "90"]  # ours')
        .replace("Every key", "Another line")
        .replace("https://example.org/simple", "https://mirror.example.org/simple")
        .replace("https://example.org/lib", "https://me:secret@example.org/lib")
        .replace('"3.12"', '"3.12.*"')
    )
    assert make_recipe(same).compute_digest() == make_recipe(FULL).compute_digest()
    for before, after in (("v1.2", "v1.3"), ('"rapidsai", "bioconda"', '"bioconda", "rapidsai"'), ("triton", "six")):
        assert make_recipe(FULL.replace(before, after)).compute_digest() != make_recipe(FULL).compute_digest()


@pytest.mark.parametrize(
    ("url", "cleaned"),
    [
        ("https://me:secret@example.org/simple", "https://example.org/simple"),
        ("git+https://token@example.org/a.git@v1", "git+https://example.org/a.git@v1"),
        ("https://example.org/t/token/private/noarch", "https://example.org/private/noarch"),
        ("https://example.org/a.whl?X-Amz-Signature=abc&x=1#sha256=0", "https://example.org/a.whl#sha256=0"),
        ("https://me:${TOKEN}@example.org/simple", "https://me:${TOKEN}@example.org/simple"),
        ("ssh://git@example.org/a.git", "ssh://git@example.org/a.git"),
    ],
)
def test_credentials_are_taken_out_of_urls(url, cleaned):
    assert strip_credentials(f'url = "{url}"') == f'url = "{cleaned}"'


def test_gpu_options_take_lists():
    assert parse_gpus(["sm_90", "8.0;8.6"]) == ("8.0", "8.6", "9.0")
    with pytest.raises(InputError, match="`--gpu`: `H100` is not a GPU architecture"):
        parse_gpus(["H100"])


def test_a_recipe_is_found_by_path_directory_or_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no `provision\.toml` here"):
        find_recipe(None)
    Path("provision.toml").write_text('description = "mine"')
    Path("environment.yml").touch()
    assert find_recipe(None).description == find_recipe(tmp_path).description == "mine"
    assert find_recipe("cuda-12.8").builtin
    for name, hint in (("cuda-128", "did you mean `cuda-12.8`"), ("environment.yml", "init --from")):
        with pytest.raises(InputError) as refused:
            find_recipe(name)
        assert hint in refused.value.hint


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(re.finditer(r'"[^"]*"', FULL))), st.text("019.*+<>=!~, ;@[]acguv-_:/\n\u0663", max_size=9))
def test_any_text_in_any_key_is_read_or_refused(location, text):
    try:
        assert (
            len(make_recipe(FULL[: location.start()] + json.dumps(text) + FULL[location.end() :]).compute_digest())
            == 64
        )
    except InputError as error:
        assert error.message.startswith("provision.toml: `")
        assert error.hint


def test_the_shipped_schema_is_the_generated_one():
    assert (DOCS / "recipe.schema.json").read_text() == format_schema()


def test_the_schema_and_the_reference_have_the_parsers_keys():
    schema, reference = build_recipe_schema(), (DOCS / "reference/recipes.md").read_text()
    tables = schema["definitions"]
    extension = tables["extensions"]["additionalProperties"]["anyOf"][1]
    for described, parsed in (
        (schema, parse._DOCUMENT),
        (schema["properties"]["linux"], parse._PER_SYSTEM),
        (schema["properties"]["target"], {"platforms", *parse._TABLES["target"]}),
        (tables["stack"], parse._TABLES["stack"]),
        (tables["dependencies"], parse._TABLES["dependencies"]),
        (extension, parse._EXTENSION),
    ):
        assert set(described["properties"]) == set(parsed)
        assert [key for key in parsed if not re.search(rf"`\[?{key}\b", reference)] == []


def test_the_schema_takes_good_recipes_and_refuses_bad_ones():
    jsonschema.Draft7Validator.check_schema(build_recipe_schema())
    validator = jsonschema.Draft7Validator(build_recipe_schema())
    for text in (FULL, *(path.read_text() for path in get_builtin_directory().glob("*.toml"))):
        validator.validate(tomllib.loads(text))
    for text in (
        "[stack]\npython = 3.10",
        '[stack]\npyton = "3"',
        '[target]\nplatforms = ["osx-64"]',
        '[extensions]\na = { git = "x", path = "y" }',
        '[extensions]\na = { path = ".", rev = "main" }',
    ):
        assert not validator.is_valid(tomllib.loads(text)), text
