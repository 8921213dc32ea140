"""`rankframe regress`: compare the regression estimators, and write the best one's results."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rankframe.cli.console import print_message, print_written_files
from rankframe.cli.file_options import FileOptions, with_file_options
from rankframe.cli.option_types import (
    OutputPathOption,
    RepeatedStrings,
    SeedOption,
    TitleOption,
    create_option,
)
from rankframe.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from rankframe.regression.comparison import RegressionComparison
    from rankframe.tables.output_directory import OutputDirectory

PredictorsArgument = Annotated[
    Path, typer.Argument(metavar="X", help="The predictors, one in each column.")
]
ResponsesArgument = Annotated[
    Path | None, typer.Argument(metavar="[Y]", help="The responses, for the same rows.")
]
ResponseColumnsOption = Annotated[
    RepeatedStrings,
    create_option(
        "--responses", "COLUMN", "Instead of Y, a column of X that is a response. May be repeated."
    ),
]
PredictOption = Annotated[
    Path | None, create_option("--predict", "FILE", "The predictors of new rows to predict.")
]
ModelsOption = Annotated[
    RepeatedStrings,
    create_option(
        "--model",
        "NAME",
        "Compare only this model; may be repeated. sparse-low-rank, row-sparse, sparse, "
        "reduced-rank, nuclear-norm, convex-sparse-low-rank, exhaustive or least-squares.",
    ),
]
FoldsOption = Annotated[
    int, typer.Option("--folds", min=2, metavar="N", help="The number of cross-validation folds.")
]
GroupsOption = Annotated[
    str | None,
    create_option(
        "--groups", "COLUMN", "A column of X. Each of its groups is held out as a whole."
    ),
]
OrderedOption = Annotated[
    bool, typer.Option("--ordered", help="The rows are in time order: hold out contiguous blocks.")
]
UnpenalizedOption = Annotated[
    RepeatedStrings,
    create_option(
        "--unpenalized", "COLUMN", "A confounder to include without shrinkage. May be repeated."
    ),
]
FalseSelectionsOption = Annotated[
    float,
    create_option(
        "--false-selections", "N", "A bound on the expected false positives in the shortlist."
    ),
]


@with_file_options
def regress(
    x_path: PredictorsArgument,
    output_path: OutputPathOption,
    y_path: ResponsesArgument = None,
    response_columns: ResponseColumnsOption = None,
    new_rows_path: PredictOption = None,
    model_names: ModelsOption = None,
    n_folds: FoldsOption = 5,
    groups: GroupsOption = None,
    is_ordered: OrderedOption = False,
    unpenalized: UnpenalizedOption = None,
    false_selections: FalseSelectionsOption = 1.0,
    seed: SeedOption = 0,
    title: TitleOption = None,
    *,
    files: FileOptions,
) -> None:
    """Predict many responses from many predictors, and select the relevant predictors.

    Compares the models by cross-validation, and writes the best one's coefficients.csv, with
    predictors.csv, comparison.csv and report.html.
    """
    from sklearn.model_selection import KFold

    from rankframe.regression.comparison import compare_regressions
    from rankframe.report.file_names import list_regression_files
    from rankframe.report.files import stage_report
    from rankframe.tables.output_directory import OutputDirectory

    if y_path is None and not response_columns:
        raise InputError("Give a file of responses, or name their columns with --responses.")
    if is_ordered and groups:
        raise InputError("Give --groups or --ordered, not both.")
    with OutputDirectory(
        output_path,
        list_regression_files(has_predictions=new_rows_path is not None),
        inputs=[x_path, y_path, new_rows_path],
        writer="rankframe regress",
    ) as output_directory:
        x, y = _read_training_tables(files, x_path, y_path, response_columns)
        new_rows = None if new_rows_path is None else _read_new_rows(files, new_rows_path, x)
        files.validate_drop_options()
        comparison = compare_regressions(
            x,
            y,
            model_names,
            cv=KFold(n_folds) if is_ordered else n_folds,
            groups=groups,
            unpenalized=files.resolve_sources(unpenalized, x, names_only=True),
            false_selections=false_selections,
            random_state=seed,
        )
        print_message("\n", comparison.summary(), "\n")
        subtitle = x_path.name if y_path is None else f"{y_path.name} from {x_path.name}"
        stage_report(comparison, output_directory, title=title, subtitle=subtitle)
        if new_rows is not None:
            _write_predictions(comparison, new_rows, output_directory)
    print_written_files(output_directory)


def _read_training_tables(
    files: FileOptions, x_path: Path, y_path: Path | None, response_columns: RepeatedStrings
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return X and Y, with the row labels that the files and options define as their index."""
    from rankframe._utils.labels import index_by_label_column
    from rankframe.regression import alignment

    tables = [files.read_table(path) for path in (x_path, y_path) if path is not None]
    frames = alignment.restore_source_indexes(
        [table.frame for table in tables], [table.source_index for table in tables]
    )
    frames = alignment.index_by_shared_columns(frames, files.find_label_columns(*frames))
    x = frames[0]
    y = frames[-1]
    if not response_columns:
        return x, y
    y = index_by_label_column(y)
    if y_path is None or y_path == x_path:
        x = y
    response_names = files.resolve_sources(response_columns, y, names_only=True)
    assert response_names is not None
    return alignment.split_responses(x, y, response_names)


def _read_new_rows(files: FileOptions, path: Path, x: pd.DataFrame) -> pd.DataFrame:
    # In a file of few rows, a text column of X may contain only values that parse as numbers.
    text_columns = [name for name, dtype in x.dtypes.items() if dtype.kind not in "biuf"]
    return files.read_table(path, text_columns).frame


def _write_predictions(
    comparison: RegressionComparison, new_rows: pd.DataFrame, output_directory: OutputDirectory
) -> None:
    from rankframe.report import file_names

    output_directory.write_csv(file_names.PREDICTIONS, comparison.predict(new_rows))
    lower, upper = comparison.predict_interval(new_rows)
    output_directory.write_csv(file_names.PREDICTIONS_LOWER, lower)
    output_directory.write_csv(file_names.PREDICTIONS_UPPER, upper)
