"""`rankframe impute`: impute the missing values of a table, and report on the model."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankframe._utils.messages import format_labels
from rankframe.cli.console import print_message, print_written_files
from rankframe.cli.file_options import FileOptions, with_file_options
from rankframe.cli.impute_options import (
    ColumnOptions,
    CovariateOptions,
    LayoutOptions,
    ModelOptions,
)
from rankframe.cli.option_types import OutputPathOption, SeedOption, TitleOption, create_option

if TYPE_CHECKING:
    from rankframe.impute.file_input import PreparedTable
    from rankframe.impute.file_output import ImputedTableWriter
    from rankframe.loris.estimator import Loris
    from rankframe.preprocessing.cells import LongTable
    from rankframe.preprocessing.table import InputSources
    from rankframe.report.file_names import TableFormat
    from rankframe.tables.output_directory import OutputDirectory


@with_file_options
def run_impute(
    table_path: Annotated[Path, typer.Argument(metavar="TABLE", help="A wide or a long table.")],
    output_path: OutputPathOption,
    *,
    covariates: CovariateOptions,
    columns: ColumnOptions,
    time_column: Annotated[
        str | None,
        create_option("--time", "COLUMN", "For longitudinal data with --row-groups, the times."),
    ] = None,
    fill_all: Annotated[
        bool,
        typer.Option(
            "--fill-all", help="Also impute missing values that seem to mean 'does not apply'."
        ),
    ] = False,
    layout: LayoutOptions,
    model_options: ModelOptions,
    draw_count: Annotated[
        int,
        typer.Option(
            "--draws", min=0, metavar="N", help="Also write N multiple imputations, in draws/."
        ),
    ] = 0,
    seed: SeedOption = 0,
    title: TitleOption = None,
    scheduler: Annotated[
        str | None,
        create_option("--scheduler", "ADDRESS", "A Dask scheduler, to fit on its workers."),
    ] = None,
    files: FileOptions,
) -> None:
    """Impute the missing values of a table of counts, measurements or mixed data.

    Writes imputed.csv, columns.csv, effects.csv, row_scores.csv, column_loadings.csv and
    report.html. Parquet input that does not fit in memory is fitted on a local Dask cluster. With a
    cluster, the directories imputed.parquet and row_scores.parquet replace those two CSV files.
    """
    from rankframe.distributed.clusters import select_cluster
    from rankframe.report.file_names import list_imputation_files
    from rankframe.tables.output_directory import OutputDirectory

    cluster = select_cluster(table_path, scheduler)
    is_lazy = cluster is not None
    table_format: TableFormat = "parquet" if is_lazy else "csv"
    output_directory = OutputDirectory(
        output_path,
        list_imputation_files(draw_count, table_format),
        inputs=[table_path, *covariates.input_paths],
        writer="rankframe impute",
    )
    with output_directory, cluster or nullcontext():
        table, sources = _read_inputs(table_path, files, layout, columns, covariates, is_lazy)

        from rankframe.loris.estimator import Loris
        from rankframe.report.files import stage_report

        model = Loris(
            table.family,
            bounds=table.bounds,
            trials=columns.trials,
            random_state=seed,
            **model_options.to_parameters(),
        )
        model.fit(table.data, times=time_column, **sources)
        print_message("\n", model.summary(), "\n")
        _stage_imputed_table(model, table.writer, output_directory, table_format, fill_all)
        draws = model.sample(draw_count, seed, fill_all=fill_all) if draw_count else ()
        report_task = partial(
            stage_report, model, output_directory, title=title, subtitle=table_path.name
        )
        _stage_draws_and_report(draws, report_task, table.writer, output_directory, table_format)
    print_written_files(output_directory)


def _read_inputs(
    table_path: Path,
    files: FileOptions,
    layout: LayoutOptions,
    columns: ColumnOptions,
    covariates: CovariateOptions,
    is_lazy: bool,
) -> tuple[PreparedTable, dict[str, Any]]:
    """Return the table, and the covariates as keyword arguments of `Loris.fit`."""
    from rankframe.impute.file_input import prepare_table

    if is_lazy:
        lazy_frame, file = files.read_table_lazily(table_path)
    else:
        lazy_frame = None
        file = files.read_table(table_path)
    long_table = layout.detect_long_table(file.frame, files)
    sources = covariates.resolve_sources(files, file.frame, is_lazy=is_lazy)
    files.validate_drop_options()
    label_columns: list[Hashable] = []
    if long_table is None:
        (label_columns,) = files.find_label_columns(file.frame)
    table = prepare_table(
        file,
        long_table,
        lazy_frame,
        family_settings=columns.parse_families(),
        bounds_settings=columns.parse_bounds(),
        label_columns=label_columns,
    )
    if long_table is not None:
        _print_long_layout(table.data, sources.values())
    return table, sources


def _print_long_layout(long_table: LongTable, sources: Iterable[InputSources | None]) -> None:
    from rankframe.impute.file_input import find_unused_columns

    column_keys = " and ".join(map(repr, long_table.column_keys))
    print_message(
        f"It is a long file of {long_table.value_column!r}: rows by {long_table.row_key!r}, "
        f"{len(long_table.column_labels):,} columns by {column_keys}."
    )
    covariate_names = [name for source in sources if source for name in source.column_names]
    if unused_columns := find_unused_columns(long_table, covariate_names):
        print_message(
            f"  Unused columns: {format_labels(unused_columns, 20)}. To use one, name it with "
            "--row-covariates, --column-covariates or --cell-covariates."
        )


def _stage_imputed_table(
    model: Loris,
    writer: ImputedTableWriter,
    output_directory: OutputDirectory,
    table_format: TableFormat,
    fill_all: bool,
) -> None:
    """Stage the single imputation and, for a Dask table, the row scores that the report omits."""
    from rankframe.report.file_names import IMPUTED, ROW_SCORES, replace_extension

    path = output_directory.stage_output(replace_extension(IMPUTED, table_format))
    # Columns on a common scale, such as counts by year, keep their expected values for summing.
    writer.write(
        model.impute(fill_all=fill_all), path, round_integer_columns=not model.shared_unit_
    )
    if table_format == "parquet":
        from rankframe.distributed.files import write_parquet

        path = output_directory.stage_output(replace_extension(ROW_SCORES, table_format))
        write_parquet(model.interaction_.row_scores, path)


def _stage_draws_and_report(
    draws: Sequence[Any],
    report_task: Callable[[], None],
    writer: ImputedTableWriter,
    output_directory: OutputDirectory,
    table_format: TableFormat,
) -> None:
    """Run one task per draw and one for the report, in threads.

    This uses the threads better than parallelising over the blocks of one table does. `draws` is
    lazy, so each table is sampled in the thread that writes it.
    """
    from rankframe._utils.threads import create_progress_bar, map_in_threads, use_thread_pool
    from rankframe.report.file_names import list_draw_files

    names = list_draw_files(len(draws), table_format)
    # On a cluster, the parallelism comes from the workers.
    thread_count = 1 if table_format == "parquet" else None
    with create_progress_bar("Drawing", len(draws)) as progress, use_thread_pool(thread_count):

        def write_draw(index: int, path: Path) -> None:
            writer.write(draws[index], path)
            progress.update()

        tasks = [report_task]
        for index, name in enumerate(names):
            tasks.append(partial(write_draw, index, output_directory.stage_output(name)))
        map_in_threads(lambda task: task(), tasks)
