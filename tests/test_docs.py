import annotationlib
import inspect
import pkgutil
import re
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import rankframe

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), names)
        pyplot.close("all")
    assert any(
        str(getattr(value, "__name__", "")).startswith("rankframe") for value in names.values()
    )


def test_api_page_lists_every_public_name():
    documented = re.findall(r"^::: rankframe\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    # The exception classes are documented with their module.
    error_names = {"InputError", "DataWarning"}
    assert set(documented) == set(rankframe.__all__) - error_names | {"errors"}


def iter_public_functions():
    """Yield the functions of the API page, and the documented methods of its classes."""
    for path in re.findall(r"^::: (\S+)$", (ROOT / "docs/api.md").read_text(), re.M):
        owner = pkgutil.resolve_name(path)
        if inspect.isfunction(owner):
            yield owner
            continue
        for name in getattr(owner, "__all__", vars(owner)):
            member = getattr(owner, name) if not name.startswith("_") else None
            is_function = inspect.isfunction(member) or inspect.ismethod(member)
            is_ours = is_function and member.__module__.startswith("rankframe")
            if is_ours and (inspect.isclass(owner) or member.__module__.startswith(path)):
                yield member


def test_public_functions_document_their_arguments_and_result():
    functions = [function for function in iter_public_functions() if function.__doc__]
    assert len(functions) > 80
    omissions = []
    for function in functions:
        signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        expected = [f"{name}:" for name in signature.parameters if name not in ("self", "cls")]
        if signature.return_annotation != "None":
            expected.append("Returns:")
        omissions += [
            (function.__qualname__, text) for text in expected if text not in function.__doc__
        ]
        if signature.return_annotation in ("Any", signature.empty):
            omissions.append((function.__qualname__, "return type"))
    assert omissions == []
