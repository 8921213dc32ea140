"""Public names of a package that are imported on first use."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any


def import_attribute(package: str, name: str, defining_modules: Mapping[str, str]) -> Any:
    """Implement the module-level `__getattr__` of `package`.

    Args:
        package: The package's qualified name.
        name: The requested attribute.
        defining_modules: For each public name, the submodule of `package` that defines it.
    """
    if name not in defining_modules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(f"{package}.{defining_modules[name]}"), name)
