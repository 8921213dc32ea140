"""Independent analyses of several species, in this process, in a process pool or on Dask."""

from collections.abc import Hashable, Mapping

from joblib import Parallel, delayed, parallel_config

from rankframe._utils.messages import Message
from rankframe._utils.threads import create_progress_bar
from rankframe.distributed import get_active_client
from rankframe.errors import InputError
from rankframe.monitoring.config import TrendConfig
from rankframe.monitoring.results import Trends
from rankframe.monitoring.scheme import SpeciesTrends
from rankframe.monitoring.single_species import analyse_single_species
from rankframe.monitoring.survey.records import SpeciesCounts
from rankframe.monitoring.survey.species import SpeciesMetadata


def _try_analyse_species(
    species: Hashable, records: SpeciesCounts, config: TrendConfig, threshold: float | None
) -> Trends | Message:
    """Return an input error as its message, so that one rare species does not stop the others."""
    try:
        return analyse_single_species(species, records, config, threshold)
    except InputError as error:
        return error.message


def _create_executor(n_jobs: int | None) -> Parallel:
    if n_jobs is None and get_active_client() is not None:
        # Only `parallel_config` registers joblib's Dask backend.
        with parallel_config(backend="dask"):
            return Parallel(-1, return_as="generator")
    return Parallel(n_jobs or 1, return_as="generator")


def analyse_multiple_species(
    records_by_species: Mapping[Hashable, SpeciesCounts],
    metadata: SpeciesMetadata,
    config: TrendConfig,
    n_jobs: int | None,
) -> SpeciesTrends:
    """Analyse every species. If all of them fail, raise the first one's `InputError`."""
    executor = _create_executor(n_jobs)
    tasks = (
        delayed(_try_analyse_species)(species, records, config, metadata.thresholds.get(species))
        for species, records in records_by_species.items()
    )
    results = {}
    errors = {}
    with create_progress_bar("Fitting", len(records_by_species), "species") as progress_bar:
        for species, outcome in zip(records_by_species, executor(tasks), strict=True):
            if isinstance(outcome, Trends):
                results[species] = outcome
            else:
                errors[species] = outcome
            progress_bar.update()
    if not results:
        raise InputError(next(iter(errors.values())))
    site_counts = {species: len(records.counts) for species, records in records_by_species.items()}
    return SpeciesTrends(metadata.groups, results, errors, site_counts, config, metadata.notes)
