"""`SpeciesTrends`, the result for a scheme of several species."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import pandas as pd

from rankframe._utils.labels import normalize_name
from rankframe._utils.messages import Message, build_summary, format_labels
from rankframe._utils.threads import use_thread_pool
from rankframe.errors import InputError
from rankframe.monitoring.config import Period, TrendConfig, format_base_period, format_period
from rankframe.monitoring.indicator import Indicator, build_indicator
from rankframe.monitoring.results import Trends
from rankframe.monitoring.slopes import Slope, build_slopes_table, format_slopes

ALL_SPECIES_LABEL = "All species"


@dataclass(frozen=True, repr=False)
class SpeciesTrends(Mapping[Hashable, Trends]):
    """A mapping from species to `Trends`, with their stacked tables and multi-species indicators.

    A species that could not be fitted is not a key, but is listed in `slopes` and `notes`.

    Attributes:
        groups: The species of each group.
    """

    groups: Mapping[Hashable, Sequence[Hashable]]
    _results: Mapping[Hashable, Trends]
    _errors: Mapping[Hashable, str]
    """The error message of each species that could not be fitted."""
    _site_counts: Mapping[Hashable, int]
    """The number of sites of every species, fitted or not, in the order of the input."""
    _config: TrendConfig
    _input_notes: Sequence[str]

    def _get_slope(self, species: Hashable, period: Period) -> Slope:
        if species in self:
            return self[species].slopes_by_period[format_period(period)]
        return Slope.create_unknown(*period, str(self._errors[species]))

    @cached_property
    def slopes_by_period(self) -> dict[str, dict[Hashable, Slope]]:
        """For reports and plots: the slopes of `periods`, by period label and then by species."""
        return {
            format_period(period): {
                species: self._get_slope(species, period) for species in self._site_counts
            }
            for period in self._config.periods
        }

    @cached_property
    def slopes(self) -> pd.DataFrame:
        """One row for each species: its main slope and class, or a `note` on why it has none."""
        main_slopes = next(iter(self.slopes_by_period.values()))
        table = build_slopes_table(main_slopes, "species")
        reasons = table.pop("reason")
        base_labels = [
            format_base_period(self[species].base_year) if species in self else ""
            for species in self._site_counts
        ]
        site_counts = list(self._site_counts.values())
        return table.assign(sites=site_counts, base_year=base_labels, note=reasons)

    @property
    def periods(self) -> pd.DataFrame:
        """The slopes by species and period."""
        slopes = {
            (species, period): period_slopes[species]
            for species in self._site_counts
            for period, period_slopes in self.slopes_by_period.items()
        }
        return build_slopes_table(slopes, ("species", "period"))

    def _stack_tables(self, attribute: str) -> pd.DataFrame:
        tables = {species: getattr(result, attribute) for species, result in self.items()}
        return pd.concat(tables, names=["species"])

    @property
    def totals(self) -> pd.DataFrame:
        """`Trends.totals` by species and year."""
        return self._stack_tables("totals")

    @property
    def index(self) -> pd.DataFrame:
        """`Trends.index` by species and year."""
        return self._stack_tables("index")

    @property
    def expected(self) -> pd.DataFrame:
        """`Trends.expected`, the totals and index with sampling errors, by species and year."""
        return self._stack_tables("expected")

    @property
    def smooth(self) -> pd.DataFrame:
        """`Trends.smooth` by species and year."""
        return self._stack_tables("smooth")

    @property
    def sites(self) -> pd.DataFrame:
        """`Trends.sites` by species and site."""
        return self._stack_tables("sites")

    def _resolve_species(self, names: list[Hashable]) -> list[Hashable]:
        """Expand names of species and groups, ignoring case and spaces. An exact species wins."""
        species_by_name: dict[str, Sequence[Hashable]] = {
            normalize_name(str(species)): [species] for species in self._site_counts
        }
        for group, members in self.groups.items():
            species_by_name[normalize_name(str(group))] = members
        unknown_names = [name for name in names if normalize_name(str(name)) not in species_by_name]
        if unknown_names:
            raise InputError(
                f"There is no species or group {format_labels(unknown_names)}. "
                f"Choose from {format_labels([*self.groups, *self._site_counts])}."
            )
        resolved_species = []
        for name in names:
            if name in self._site_counts:
                resolved_species.append(name)
            else:
                resolved_species.extend(species_by_name[normalize_name(str(name))])
        return resolved_species

    def indicator(self, species: Hashable | Iterable[Hashable] | None = None) -> Indicator:
        """Compute a multi-species indicator: the chained geometric mean of the indices.

        Each species contributes from the first year of its trend to the last, and is excluded if
        that trend is unknown. A total is raised to at least half of the species' smallest observed
        total. The part of a yearly change that exceeds tenfold is deferred to the following years.

        Args:
            species: The name of a species or a group, or a list of such names. By default all
                species.

        Returns:
            The indicator.

        Raises:
            InputError: A name is unknown, or none of the species has a known trend.
        """
        if species is None:
            names = list(self._site_counts)
        elif pd.api.types.is_list_like(species):
            names = list(cast("Iterable[Hashable]", species))
        else:
            names = [cast("Hashable", species)]
        totals_by_species = {
            name: self[name].yearly_totals if name in self else self._errors[name]
            for name in self._resolve_species(names)
        }
        with use_thread_pool():
            return build_indicator(totals_by_species, self._config)

    @cached_property
    def indicators(self) -> dict[Hashable, Indicator]:
        """The indicators of `"All species"` and of each group, if they have a known trend."""
        indicators = {}
        for group, members in {ALL_SPECIES_LABEL: None, **self.groups}.items():
            with suppress(InputError):
                indicators[group] = self.indicator(members)
        return indicators

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes that all species share, and the reasons for missing trends and indicators."""
        first_notes, *other_notes = (result.notes for result in self.values())
        notes = list(self._input_notes)
        notes += [note for note in first_notes if all(note in other for other in other_notes)]

        base = self._config.base_period
        rebased_species = [species for species, result in self.items() if result.base_year != base]
        if base is not None and rebased_species:
            notes.append(
                f"Not detected in {format_base_period(base)}, so with another base year: "
                f"{format_labels(rebased_species)}."
            )
        empty_groups = [group for group in self.groups if group not in self.indicators]
        if empty_groups:
            notes.append(
                f"Groups with no known trend have no indicator: {format_labels(empty_groups)}."
            )
        for species, result in self.items():
            if result.slope.reason:
                notes.append(f"{species}: {result.slope.reason}.")
        notes += [Message(f"{species}: ", error) for species, error in self._errors.items()]
        return tuple(notes)

    def __getitem__(self, species: Hashable) -> Trends:
        """Look up a species. A numeric code may be passed as a number or as a string."""
        return self._results[self._species_by_string.get(str(species), species)]

    @cached_property
    def _species_by_string(self) -> dict[str, Hashable]:
        return {str(species): species for species in self._results}

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def summary(self) -> str:
        """Describe the results.

        Returns:
            The slopes of the indicators and species in each period, and the notes, as text.
        """
        lines = []
        for period, species_slopes in self.slopes_by_period.items():
            indicator_slopes = {
                f"[{group}]": indicator.slopes_by_period[period]
                for group, indicator in self.indicators.items()
            }
            lines.append(f"From {period}:")
            lines.append(format_slopes({**indicator_slopes, **species_slopes}, "species"))
        return build_summary(lines, self.notes)

    def __repr__(self) -> str:
        return self.summary()
