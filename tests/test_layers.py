import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import rankframe

PACKAGE = Path(rankframe.__file__).parent
# From the top down. A layer may import only from itself and from the lines below it.
# A module belongs to the layer with the longest matching prefix.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"report"},
    {"plot"},
    {"monitoring"},
    {"loris", "regression"},
    {"impute"},
    {"count_model", "distributed"},
    {"preprocessing", "datasets"},
    {"tables"},
    {"loris.model_selection"},
    {"loris.solvers"},
    {"loris.objective"},
    {"random_matrix"},
    {"_linalg"},
    {"_utils"},
    {"errors"},
    {"_utils.messages"},
]
DEPTH = {layer: depth for depth, layers in enumerate(LAYERS) for layer in layers}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def iter_imports(module):
    """Every module that one imports, also inside its functions and for its annotations."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def get_layer(module):
    prefixes = (layer for layer in DEPTH if f"{module}.".startswith(f"rankframe.{layer}."))
    return max(prefixes, key=len)


def find_importers(*libraries):
    return {
        module
        for module in MODULES
        if any(name.split(".")[0] in libraries for name in iter_imports(module))
    }


def test_imports_point_down_and_form_no_cycle():
    graph = {
        module: {name for name in iter_imports(module) if name.startswith("rankframe.")}
        for module in MODULES.keys() - {"rankframe"}
    }
    edges = {(get_layer(module), get_layer(name)) for module in graph for name in graph[module]}
    assert ("monitoring", "preprocessing") in edges
    upward_edges = [(a, b) for a, b in edges if a != b and DEPTH[b] <= DEPTH[a]]
    assert upward_edges == []
    TopologicalSorter(graph).prepare()


def test_numerical_layers_do_not_import_data_frames():
    importers = find_importers("pandas", "narwhals") - {"rankframe._utils.labels"}
    assert max(DEPTH[get_layer(module)] for module in importers) == DEPTH["tables"]


def test_only_the_distributed_package_imports_dask():
    assert set(map(get_layer, find_importers("dask", "distributed"))) == {"distributed"}


def test_only_the_cli_spells_flags():
    layers = {
        get_layer(module)
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and re.search(r"(^| )--[a-z]", str(node.value))
    }
    assert layers == {"cli"}


def list_loaded_modules(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_importing_loads_nothing_heavy():
    loaded = list_loaded_modules("import rankframe, rankframe.cli")
    assert "rankframe" in loaded
    assert not loaded & {"numba", "matplotlib", "dask", "distributed", "numpy"}


def test_the_estimators_load_neither_matplotlib_nor_dask():
    loaded = list_loaded_modules(
        "import rankframe as rf; rf.trends, rf.Loris, rf.RowSparseRegression, rf.report.save"
    )
    assert "sklearn" in loaded
    assert not loaded & {"matplotlib", "dask", "distributed"}
