"""Rendering of any result as an HTML page, or as the directory of files that its command writes."""

import os
from collections.abc import Hashable, Mapping
from contextlib import closing
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

from rankframe._utils.threads import create_progress_bar
from rankframe.errors import InputError
from rankframe.report import file_names
from rankframe.tables.output_directory import OutputDirectory
from rankframe.tables.writing import write_csv

if TYPE_CHECKING:
    from rankframe.loris.estimator import Loris
    from rankframe.monitoring.results import Trends
    from rankframe.monitoring.scheme import SpeciesTrends
    from rankframe.regression.comparison import RegressionComparison

# Each module defines `get_default_title`, `build_tables` and `render_report`. The keys are class
# names and not classes, because importing the libraries of the other results would take a second.
_REPORT_MODULES = {
    "Trends": "monitoring",
    "SpeciesTrends": "scheme",
    "Loris": "imputation",
    "RegressionComparison": "regression",
}


def _import_report_module(result: object) -> ModuleType:
    for cls in type(result).__mro__:
        if cls.__name__ in _REPORT_MODULES:
            return import_module(f"rankframe.report.{_REPORT_MODULES[cls.__name__]}")
    raise InputError(
        "result must be the result of trends or compare_regressions, or a fitted Loris, "
        f"not this {type(result).__name__}."
    )


def html(
    result: Trends | SpeciesTrends | Loris | RegressionComparison,
    *,
    title: str | None = None,
    subtitle: str = "",
) -> str:
    """Render the report on a result as one self-contained HTML page.

    Args:
        result: The result of `trends` or `compare_regressions`, or a fitted `Loris`.
        title: The heading. By default the species' name, or the kind of analysis.
        subtitle: Text below the heading, such as the name of the data set.

    Returns:
        The HTML document. It loads no external resource.
    """
    module = _import_report_module(result)
    title = title or module.get_default_title(result)
    return module.render_report(result, title=title, subtitle=subtitle)


def save(
    result: Trends | SpeciesTrends | Loris | RegressionComparison,
    folder: str | os.PathLike[str],
    *,
    title: str | None = None,
    subtitle: str = "",
) -> list[Path]:
    """Write `report.html` and the result's tables as CSV, as the corresponding command does.

    For a `Loris`, the tables are its columns, effects and components. Save the result of `impute()`
    like any other frame.

    The only files that are replaced are unmodified ones that this function wrote for the same type
    of result.

    Args:
        result: The result of `trends` or `compare_regressions`, or a fitted `Loris`.
        folder: The output directory. It is created if it does not exist.
        title: The heading. By default the species' name, or the kind of analysis.
        subtitle: Text below the heading, such as the name of the data set.

    Returns:
        The paths of the written files.
    """
    if Path(folder).suffix.lower() in (".html", ".htm", ".csv"):
        raise InputError(
            f"`folder` must be a directory path, not the file name {str(folder)!r}. "
            "For a single page, use rankframe.report.html."
        )
    writer = f"rankframe.report.save({type(result).__name__})"
    with OutputDirectory(folder, writer=writer) as output_directory:
        stage_report(result, output_directory, title=title, subtitle=subtitle)
    return output_directory.written_paths


def stage_report(
    result: Trends | SpeciesTrends | Loris | RegressionComparison,
    output_directory: OutputDirectory,
    *,
    title: str | None,
    subtitle: str,
    n_jobs: int = 1,
) -> None:
    """Stage the page and the tables. `n_jobs` processes render the reports of several species."""
    module = _import_report_module(result)
    title = title or module.get_default_title(result)
    page_options = {}
    if isinstance(result, Mapping):
        species_subtitle = " \N{MIDDLE DOT} ".join(filter(None, [title, subtitle]))
        page_options["report_links"] = _stage_species_reports(
            cast("SpeciesTrends", result), output_directory, species_subtitle, n_jobs
        )
    for name, frame in module.build_tables(result).items():
        output_directory.write_csv(name, frame)
    page = module.render_report(result, title=title, subtitle=subtitle, **page_options)
    output_directory.write_text(file_names.REPORT, page)


def _stage_species_reports(
    results: SpeciesTrends, output_directory: OutputDirectory, subtitle: str, n_jobs: int
) -> dict[Hashable, str]:
    """Stage a directory for each species, and return the relative paths of their pages."""
    from joblib import Parallel, delayed

    directories = file_names.assign_species_directories(results.slopes.index)
    tasks = (
        delayed(_write_species_report)(
            result.without_model(), output_directory.stage_output(directories[species]), subtitle
        )
        for species, result in results.items()
    )
    completions = Parallel(n_jobs, backend="loky", return_as="generator")(tasks)
    with closing(completions), create_progress_bar("Reports", len(results), "species") as progress:
        for _ in completions:
            progress.update()
    return {species: f"{directories[species]}/{file_names.REPORT}" for species in results}


def _write_species_report(result: Trends, directory: Path, subtitle: str) -> None:
    directory.mkdir(parents=True)
    for name, frame in _import_report_module(result).build_tables(result).items():
        write_csv(frame, directory / name)
    (directory / file_names.REPORT).write_text(html(result, subtitle=subtitle), encoding="utf-8")
