"""Lazy imports (PEP 810) for the command's own process. A program that imports the library is not affected."""

import sys

# The packages that every command loads. Others may depend on the side effects of their imports.
_LAZY_IMPORTERS = sys.stdlib_module_names | {"provision", "typer", "pydantic", "pydantic_core", "msgspec", "packaging"}


def enable_lazy_imports() -> None:
    if sys.version_info >= (3, 15):
        sys.set_lazy_imports_filter(lambda importer, name, fromlist: (importer or "").split(".")[0] in _LAZY_IMPORTERS)
        sys.set_lazy_imports("all")
