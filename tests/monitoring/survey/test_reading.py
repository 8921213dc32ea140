"""An ambiguous survey file gives the correct totals, or an error that suggests valid options."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rankframe as rf

WIDE = rf.datasets.waterbirds(12, 8, coverage=(0.8, 0.8)).counts.clip(upper=150)
WIDE = WIDE.set_axis(range(1997, 2005), axis=1).rename_axis(columns="year")
LONG = WIDE.stack().dropna().astype(int).rename("count").reset_index()
SUMMARY_ROWS = {
    "total": {"All sites": WIDE.sum()},
    "total and visits": {"Total": WIDE.sum(), "Sites counted": WIDE.count()},
    "three": {"Gemiddeld": WIDE.mean().round(1), "Som": WIDE.sum(), "Max": WIDE.max()},
    "mean": {"Moyenne": WIDE.mean().round(2)},
    "out of date": {"UK": WIDE.sum() + (WIDE.columns == 2004)},
}


def compute_trim_totals(table):
    return rf.trends(table, model="trim").totals["total"]


EXPECTED_TOTALS = compute_trim_totals(WIDE)


@pytest.fixture
def run_trends(command):
    """A function that runs `rankframe trends` with TRIM, and returns the totals."""

    def run(*arguments):
        command("trends", *arguments, "--model=trim")
        table = pd.read_csv("out/totals.csv")
        return table.set_index([name for name in ("species", "year") if name in table])["total"]

    return run


@pytest.fixture
def get_suggestions(command):
    """A function that expects `rankframe trends` to fail, and returns the suggested options."""
    return lambda *arguments: parse_suggested_options(command("trends", *arguments, code=2))


def parse_suggested_options(output):
    """Return the options that an error message suggests, each as a list of arguments."""
    message = output.split("Error:")[1]
    options = re.findall(r"(--[a-z-]+ (?:'[^']*'|[\w%+=/-]+(?:\.\d+| \d{4})?))", message)
    return [shlex.split(option) for option in options]


def assert_totals_equal(actual, expected=EXPECTED_TOTALS):
    pd.testing.assert_series_equal(
        actual.sort_index(),
        expected.sort_index(),
        atol=1e-5,
        check_dtype=False,
        check_index_type=False,
    )


def build_total_row(table, label):
    return table.sum().to_frame(label).T


def stack_rows(*tables):
    return pd.concat(tables).rename_axis("site")


def simulate_three_species(seed=0):
    """Return a long table of three species on the same visits, with their zeros listed."""
    rng = np.random.default_rng(seed)
    means = {"teal": 20, "smew": 2 * 0.7 ** (LONG["year"] - 1997), "coot": 1}
    tables = [
        LONG.assign(species=species, count=rng.poisson(mean, len(LONG)))
        for species, mean in means.items()
    ]
    return pd.concat(tables, ignore_index=True)


@pytest.mark.parametrize("sentinel", [999, 9999, 888])
@pytest.mark.parametrize("is_wide", [True, False])
def test_sentinel_value_is_not_silently_counted(run_trends, get_suggestions, sentinel, is_wide):
    table = WIDE.fillna(sentinel).astype(int)
    if not is_wide:
        table = table.stack().rename("count").reset_index()
    as_missing, as_count = get_suggestions(table)
    assert_totals_equal(run_trends(table, *as_missing))
    assert_totals_equal(run_trends(table, *as_count), WIDE.fillna(sentinel).sum().rename("total"))
    with pytest.warns(rf.DataWarning, match=f"{sentinel} occurs .* looks like a code"):
        assert rf.trends(table, model="trim").totals["imputed_share"].max() == 0


def test_sentinel_among_larger_counts_is_detected_by_frequency(command):
    counts = rf.datasets.waterbirds(60, 8).counts * 31
    assert counts.max(axis=None) > 5000
    assert "--na 999" in command("trends", counts.fillna(999), code=2)
    command("trends", counts.mask(counts == counts.max(axis=None), 999), "--model=trim")


@pytest.mark.parametrize("case", SUMMARY_ROWS)
@pytest.mark.parametrize("is_on_top", [True, False])
def test_summary_rows_are_detected_by_values(run_trends, case, is_on_top):
    summary = pd.DataFrame(SUMMARY_ROWS[case]).T
    table = stack_rows(summary, WIDE) if is_on_top else stack_rows(WIDE, summary)
    assert_totals_equal(run_trends(table))
    assert_totals_equal(compute_trim_totals(table))
    assert_totals_equal(run_trends(table.stack().dropna().rename("count").reset_index()))


def test_subtotals_are_dropped(run_trends):
    north = WIDE[:5]
    south = WIDE[5:]
    table = stack_rows(
        north,
        build_total_row(north, "North"),
        south,
        build_total_row(south, "South"),
        build_total_row(WIDE, "Both"),
    )
    assert_totals_equal(run_trends(table))


def test_total_between_sites_is_dropped(run_trends):
    table = stack_rows(WIDE[:7], build_total_row(WIDE, "Overall"), WIDE[7:])
    assert_totals_equal(run_trends(table))


def test_total_of_species_is_dropped(run_trends):
    counts = {"a": LONG["count"], "b": 2 * LONG["count"] + 9, "ducks": 3 * LONG["count"] + 9}
    table = pd.concat([LONG.assign(species=name, count=values) for name, values in counts.items()])
    assert set(run_trends(table).index.get_level_values("species")) == {"a", "b"}


def test_row_is_not_dropped_for_its_label_alone(run_trends, get_suggestions):
    smallest_site = WIDE.sum(axis=1).idxmin()
    renamed = WIDE.rename({smallest_site: "Somme"}).sort_index(ascending=False)
    assert_totals_equal(run_trends(renamed))
    table = stack_rows(WIDE, 2 * build_total_row(WIDE, "Total"))
    as_summary, as_data = get_suggestions(table)
    assert_totals_equal(run_trends(table, *as_summary))
    assert (run_trends(table, *as_data) > EXPECTED_TOTALS).all()


def test_site_close_to_mean_of_small_counts_is_kept():
    rng = np.random.default_rng(0)
    for _ in range(5):
        means = np.exp(rng.normal(0, 1, (40, 1))) * rng.gamma(2, 0.5, (40, 40))
        counts = pd.DataFrame(rng.poisson(means), columns=range(1980, 2020))
        counts.iloc[0] = counts[1:].mean().round().where(rng.random(40) < 0.6, 7)
        assert len(rf.trends(counts, model="trim").counts) == 40


def test_site_appended_after_total_is_kept(run_trends):
    table = stack_rows(WIDE, pd.DataFrame({"All": WIDE.sum(), "new site": WIDE.iloc[0] + 7}).T)
    assert_totals_equal(run_trends(table), compute_trim_totals(table.drop("All")))


def test_total_row_disambiguates_thousands_separator(run_trends):
    table = stack_rows(WIDE, build_total_row(WIDE, "Total")) * 5000
    formatted = table.map("{:,.0f}".format, na_action="ignore")
    assert_totals_equal(run_trends(formatted), 5000 * EXPECTED_TOTALS)


def test_unrecognised_species_column_is_suggested(run_trends, get_suggestions):
    spellings = np.where(LONG.index % 3, "Teal", "TEAL")
    table = pd.concat([LONG.assign(bird=names) for names in (spellings, "Smew", "Coot")])
    table = table.rename(columns={"site": "SITE_ID"})
    as_species, as_duplicates = get_suggestions(table)
    assert_totals_equal(run_trends(table, *as_species)["Teal"])
    assert_totals_equal(run_trends(table, *as_duplicates), 3 * EXPECTED_TOTALS)


def test_records_without_site_can_be_dropped(run_trends, get_suggestions):
    table = pd.concat([LONG, LONG[:1].assign(site=None)])
    assert_totals_equal(run_trends(table, *get_suggestions(table)[0]))


@pytest.mark.parametrize(
    "format_year", ["{:02}".format, "{}".format, lambda year: f"{year:02}/{(year + 1) % 100:02}"]
)
def test_two_digit_years_cross_century(run_trends, format_year):
    assert_totals_equal(run_trends(LONG.assign(year=(LONG["year"] % 100).map(format_year))))
    assert_totals_equal(run_trends(WIDE.rename(columns=lambda year: format_year(year % 100))))


@pytest.mark.parametrize(("year", "typo"), [(1999, 1909), (2003, 2030), (1998, 1989)])
def test_mistyped_year_is_rejected(run_trends, get_suggestions, year, typo):
    row = LONG["year"].eq(year).idxmax()
    table = LONG.assign(year=LONG["year"].mask(LONG.index == row, typo))
    exclude_year, include_year = get_suggestions(table)
    assert_totals_equal(run_trends(table, *exclude_year), compute_trim_totals(LONG.drop(row)))
    assert typo in run_trends(table, *include_year).index
    with pytest.raises(rf.InputError, match=f"year {typo} lies"):
        rf.trends(WIDE.rename(columns={year: typo}))


def test_isolated_early_year_is_not_rejected_as_typo(run_trends):
    assert 1961 in run_trends(pd.concat([LONG, LONG[:1].assign(year=1961)])).index


def test_leading_and_trailing_empty_years_are_dropped_unless_requested(run_trends):
    table = WIDE.reindex(columns=range(1994, 2012))
    assert_totals_equal(run_trends(table))
    assert_totals_equal(run_trends(table.stack().rename("count").reset_index()))
    assert rf.trends(table, years=(1997, 2006)).totals.index[-1] == 2006


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y 08:30", "%d %b %Y", "%Y%m%d"]
)
def test_dates_provide_years_and_months(run_trends, get_suggestions, date_format):
    def build_dated_table(month, day):
        dates = pd.to_datetime(LONG[["year"]].assign(month=month, day=day))
        return LONG.drop(columns="year").assign(when=dates.dt.strftime(date_format))

    for options in ([], ["--year", "when"], ["--date", "when"]):
        assert_totals_equal(run_trends(build_dated_table(1, 5), *options))
    two_visits = pd.concat([build_dated_table(1, 15), build_dated_table(2, 3)])
    as_months, as_duplicates = get_suggestions(two_visits)
    assert_totals_equal(run_trends(two_visits, *as_months), 2 * EXPECTED_TOTALS)
    assert_totals_equal(run_trends(two_visits, *as_duplicates))


def test_ambiguous_day_month_order_is_rejected(run_trends, get_suggestions):
    table = pd.concat([LONG.assign(year=f"{day}/01/" + LONG["year"].astype(str)) for day in (2, 3)])
    options = ["--month", "year", "--duplicates", "max"]
    day_first, month_first = get_suggestions(table, *options)
    assert_totals_equal(run_trends(table, *options, *day_first))
    assert_totals_equal(run_trends(table, *options, *month_first), 2 * EXPECTED_TOTALS)


@pytest.mark.parametrize("months", [[4, 5, 6], ["Jan", "Feb"]])
def test_month_of_single_yearly_visit_adds_no_occasions(run_trends, get_suggestions, months):
    table = LONG.assign(month=np.random.default_rng(0).choice(months, len(LONG)))
    assert_totals_equal(run_trends(table))
    repeat_visits = table[table["month"] == months[0]][:2].assign(month=months[1])
    table = pd.concat([table, repeat_visits])
    as_months, drop_month, as_duplicates = get_suggestions(table)
    assert_totals_equal(run_trends(table, *drop_month, *as_duplicates))
    assert run_trends(table, *as_months).sum() > 1.5 * EXPECTED_TOTALS.sum()


@pytest.mark.parametrize("label", ["late 1999-00", "remarks"])
def test_column_between_years_can_be_dropped(run_trends, get_suggestions, label):
    table = WIDE.copy()
    table.insert(3, label, 3)
    assert_totals_equal(run_trends(table, *get_suggestions(table)[0]))


@pytest.mark.parametrize("listed_zero_count", [0, 1, 3])
def test_unlisted_species_is_zero_if_table_omits_zeros(run_trends, listed_zero_count):
    complete = simulate_three_species()
    expected = run_trends(complete)
    zero_rows = complete.index[complete["count"] == 0]
    table = complete.drop(zero_rows[listed_zero_count:])
    assert_totals_equal(run_trends(table), expected)
    assert_totals_equal(compute_trim_totals(table), expected)


def test_unlisted_species_is_missing_if_table_lists_zeros(run_trends):
    complete = simulate_three_species()
    dropped_rows = complete.query("species == 'smew'").index[::12]
    expected = run_trends(complete.assign(count=complete["count"].drop(dropped_rows)))
    assert_totals_equal(run_trends(complete.drop(dropped_rows)), expected)


def test_partly_listed_zeros_are_rejected_as_ambiguous(run_trends, get_suggestions):
    complete = simulate_three_species()
    expected = run_trends(complete)
    for condition in ("count > 0 or species == 'smew'", "count > 0 or year > 2002"):
        table = complete.query(condition)
        as_zero, as_missing = get_suggestions(table)
        assert_totals_equal(run_trends(table, *as_zero), expected)
        assert run_trends(table, *as_missing)["coot"].sum() > 1.1 * expected["coot"].sum()


@pytest.mark.parametrize("column", ["Binomial", "Genus"])
def test_species_with_same_epithet_are_not_merged(run_trends, get_suggestions, column):
    table = WIDE.assign(Genus=["Ardea", "Tyto"] * 6, Species="alba")
    table = table.assign(Binomial=table["Genus"] + "_alba")[[column, "Species", *WIDE]]
    as_two_species, as_one_species = get_suggestions(table)
    assert run_trends(table, *as_two_species).index.get_level_values("species").nunique() == 2
    assert_totals_equal(run_trends(table, *as_one_species))


def test_drop_options_remove_rows_and_reject_unmatched_name(command, run_trends):
    table = pd.concat(
        [LONG.assign(valid="yes"), LONG[:9].assign(valid="no"), LONG[:1].assign(site="test")]
    )
    assert_totals_equal(run_trends(table, "--drop-rows", "valid=no", "--drop-rows", "Test"))
    assert "--drop vlaid matches nothing" in command("trends", table, "--drop", "vlaid", code=2)


def test_impute_command_parses_season_labels_and_month_names(command):
    def run_impute(table):
        command("impute", table, "--interaction-penalty=inf")
        return pd.read_csv("out/imputed.csv")

    yearly = LONG.query("year != 2000")
    monthly = pd.concat([yearly.assign(month=1), yearly.assign(month=2)], ignore_index=True)
    for table in (monthly, yearly):
        seasons = table["year"].map(lambda year: f"{year}/{(year + 1) % 100:02}")
        labelled_table = table.assign(year=seasons).replace({"month": {1: "Jan", 2: "Feb"}})
        expected = run_impute(table)
        actual = run_impute(labelled_table)
        pd.testing.assert_series_equal(actual["count"], expected["count"])
        assert set(actual["year"]) == {*seasons, "2000"}


@pytest.mark.parametrize("seed", range(30))
def test_random_layout_gives_expected_totals_or_valid_suggestion(command, seed):
    table = simulate_three_species(seed)
    expected = compute_trim_totals(table)
    flags = np.random.default_rng(seed).random(5) < 0.5
    is_wide, has_dates, has_zeros, has_totals, has_empty_row = flags
    if has_totals:
        sums = table.groupby(["species", "year"], as_index=False)["count"].sum()
        table = pd.concat([table, sums.assign(site="Everywhere")])
    if not has_zeros:
        table = table[table["count"] > 0]
    if is_wide:
        table = table.pivot(index=["species", "site"], columns="year", values="count").reset_index()
    elif has_dates:
        dates = pd.to_datetime(table[["year"]].assign(month=1, day=14))
        table = table.assign(date=dates).drop(columns="year")
    table = table.sample(frac=1, random_state=seed).rename(columns=lambda name: str(name).title())
    if has_empty_row:
        table = table.reset_index(drop=True).reindex([0, 1, -1, *range(2, len(table))])
    writers = [("a.csv", table.to_csv), ("a.xlsx", table.to_excel), ("a.parquet", table.to_parquet)]
    path, write_table = writers[seed % 3]
    write_table(path, index=False)

    output = command("trends", path, "--model=trim", code=None)
    if not Path("out").exists():
        assert is_wide, output
        assert not has_zeros, output
        command("trends", path, "--model=trim", *parse_suggested_options(output)[0])
    actual = pd.read_csv("out/totals.csv", index_col=["species", "year"])["total"]
    assert_totals_equal(actual, expected)
