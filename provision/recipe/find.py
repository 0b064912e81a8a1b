"""Finding a recipe: a file, a built-in one, or `./provision.toml`."""

from pathlib import Path

from provision.recipe.model import Recipe
from provision.recipe.parse import read_recipe
from provision.standalone.project import RECIPE_FILE, find_upwards
from provision.utils.errors import InputError, suggest_name

DEFAULT_RECIPE = Path(RECIPE_FILE)


def get_builtin_directory() -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent.parent
    shipped = package / "builtin" / "recipes"
    return shipped if shipped.is_dir() else package.parent / "recipes"


def list_builtin_names() -> list[str]:
    return sorted(path.stem for path in get_builtin_directory().glob("*.toml"))


def read_builtin_recipes() -> list[Recipe]:
    return [read_recipe(get_builtin_directory() / f"{name}.toml", builtin=True) for name in list_builtin_names()]


def find_project_recipe() -> Path | None:
    """`provision.toml` in the current directory or in the nearest parent."""
    return Path(path) if (path := find_upwards(RECIPE_FILE)) else None


def list_environment_recipes(recipe: Recipe) -> list[Recipe]:
    """`recipe`, then each of its named environments."""
    return [recipe, *(read_recipe(recipe.path, environment=name) for name in recipe.environment_names)]


def find_recipe(name: str | Path | None, environment: str | None = None) -> Recipe:
    if name is None and not (name := find_project_recipe()):
        hint = "write one with `provision init`, or name a built-in recipe from `provision list`"
        raise InputError(f"there is no `{DEFAULT_RECIPE}` here", hint)
    path = Path(name)
    if not path.is_file() and str(name) in list_builtin_names():
        return read_recipe(get_builtin_directory() / f"{name}.toml", builtin=True, environment=environment)
    if path.is_dir():
        return read_recipe(path / DEFAULT_RECIPE, environment=environment)
    if not path.exists() and path.suffix != ".toml" and len(path.parts) == 1:
        raise InputError(
            f"`{name}` is neither a file nor a built-in recipe", suggest_name(str(name), list_builtin_names())
        )
    if path.suffix in (".lock", ".yml", ".yaml", ".txt") or path.name == "pyproject.toml":
        hint = "name its recipe" if path.suffix == ".lock" else f"make one with `provision init --from {path}`"
        raise InputError(f"`{path}` is not a recipe", hint)
    return read_recipe(path, environment=environment)
