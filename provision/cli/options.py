"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from provision import api


def _complete_recipe_names(incomplete: str) -> list[str]:

    directory = incomplete[: incomplete.rfind("/") + 1]
    files = sorted(directory + path.name for path in Path(directory).glob("*.toml"))
    return [name for name in (*files, *api.list_builtin_names()) if name.startswith(incomplete)]


_RECIPE = "A path, or the name of a built-in recipe. Default: ./provision.toml."
RecipeArgument = Annotated[
    str | None, typer.Argument(help=_RECIPE, show_default=False, autocompletion=_complete_recipe_names)
]
RecipesArgument = Annotated[
    list[str] | None, typer.Argument(help=_RECIPE, show_default=False, autocompletion=_complete_recipe_names)
]
PrefixOption = Annotated[
    Path | None, typer.Option("--prefix", metavar="DIR", help="The environment. Default: ./.provision/env.")
]
GpusOption = Annotated[
    list[str] | None, typer.Option("--gpu", metavar="ARCH", help="A GPU to build for, like 8.6 or sm_86. Repeatable.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OfflineOption = Annotated[bool, typer.Option("--offline", help="Use only the cache.")]
EnvironmentOption = Annotated[
    str | None, typer.Option("--environment", metavar="NAME", help="One of the recipe's named environments.")
]
