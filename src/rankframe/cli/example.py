"""`rankframe example`: write simulated data sets."""

from rankframe.cli.console import print_written_files
from rankframe.cli.option_types import OutputPathOption, SeedOption


def run_example(output_path: OutputPathOption, seed: SeedOption = 0) -> None:
    """Write simulated counts of one species and of several, as input for the other commands."""
    from rankframe import datasets
    from rankframe.tables.output_directory import OutputDirectory

    survey = datasets.waterbirds(random_state=seed)
    scheme = datasets.scheme(random_state=seed)
    tables = {
        "simulated_counts.csv": survey.counts,
        "simulated_sites.csv": survey.sites,
        "simulated_years.csv": survey.years,
        "simulated_scheme.csv": scheme.counts,
        "simulated_species.csv": scheme.species,
    }
    with OutputDirectory(output_path, writer="rankframe example") as output_directory:
        for name, frame in tables.items():
            output_directory.write_csv(name, frame)
    print_written_files(output_directory)
