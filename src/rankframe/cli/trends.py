"""`rankframe trends`: the totals, index and trend of monitored species."""

from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from rankframe.cli.console import print_message, print_written_files
from rankframe.cli.file_options import FileOptions, with_file_options
from rankframe.cli.option_types import OutputPathOption, SeedOption, TitleOption, create_option
from rankframe.cli.trends_options import (
    AuxiliaryOptions,
    ModelOptions,
    PeriodOptions,
    RecordOptions,
    TrendModel,
)

# Starting worker processes takes as long as analysing about this many species.
MAX_SPECIES_IN_ONE_PROCESS = 6


@with_file_options
def run_trends(
    counts_path: Annotated[
        Path,
        typer.Argument(
            metavar="COUNTS", help="Sites x years, or a long table of site, year and count."
        ),
    ],
    output_path: OutputPathOption,
    *,
    auxiliary: AuxiliaryOptions,
    period_options: PeriodOptions,
    model_options: ModelOptions,
    records: RecordOptions,
    jobs: Annotated[
        int | None,
        create_option(
            "--jobs", "N", "The number of processes for many species. By default one per core."
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        create_option("--scheduler", "ADDRESS", "A Dask scheduler, to distribute the species."),
    ] = None,
    seed: SeedOption = 0,
    title: TitleOption = None,
    files: FileOptions,
) -> None:
    """Estimate yearly totals, an index and a trend from counts with missing values.

    COUNTS is CSV, a workbook or Parquet. An empty count or an absent record is a missing value, and
    0 is a visit on which no individual was counted. To try it:

    \b
      rankframe example --out demo
      rankframe trends demo/simulated_scheme.csv --out demo/results

    Writes report.html, and the totals, indices, slopes and sites as CSV. For several species, it
    writes a multi-species indicator, summary.csv, and a directory for each species.
    """
    from rankframe.report.file_names import list_common_trend_files
    from rankframe.tables.output_directory import OutputDirectory

    arguments = period_options.to_arguments() | model_options.to_arguments()
    output_directory = OutputDirectory(
        output_path,
        list_common_trend_files(),
        inputs=[counts_path, *auxiliary.input_paths],
        writer="rankframe trends",
    )
    with output_directory, ExitStack() as stack:
        counts = files.read_table(counts_path).frame
        arguments |= records.to_arguments(files, counts)
        species = records.list_species(counts)
        output_directory.validate_targets(_list_output_files(species, auxiliary, model_options))
        arguments |= auxiliary.resolve_sources(files, counts)
        files.validate_drop_options()
        if scheduler is not None:
            from rankframe.distributed.clusters import connect_to_scheduler

            stack.enter_context(connect_to_scheduler(scheduler))

        from rankframe import trends
        from rankframe.report.files import stage_report

        default_jobs = -1 if len(species) > MAX_SPECIES_IN_ONE_PROCESS else 1
        fit_jobs = jobs
        # A cluster already has workers, and fitting TRIM is faster than starting processes.
        if jobs is None and not scheduler and model_options.model != TrendModel.TRIM:
            fit_jobs = default_jobs
        result = trends(counts, **arguments, n_jobs=fit_jobs, random_state=seed)
        print_message("\n", result.summary(), "\n")
        report_jobs = jobs or default_jobs
        stage_report(
            result, output_directory, title=title, subtitle=counts_path.name, n_jobs=report_jobs
        )
    print_written_files(output_directory)


def _list_output_files(
    species: list[Hashable], auxiliary: AuxiliaryOptions, model_options: ModelOptions
) -> list[str]:
    from rankframe.report.file_names import list_scheme_files, list_species_files

    species_files = list_species_files(
        has_effects=model_options.model != TrendModel.TRIM, has_regions=bool(auxiliary.regions)
    )
    if len(species) <= 1:
        return species_files
    return list_scheme_files(species, species_files, has_threshold=bool(auxiliary.threshold))
