"""The thresholds of schema inference."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchemaHyperparameters:
    """Thresholds of the rules that infer each column's role, family and scale.

    All are heuristics that were chosen empirically. None has a derivation.
    """

    # Passthrough columns.
    min_unique_labels: int = 3
    """A text column whose values are all distinct is an identifier from this many values."""
    low_cardinality: int = 10
    """Above this many labels, text with under two rows per label is not categorical."""
    high_cardinality: int = 20
    """Above this many labels, categorical text needs `min_rows_per_category`, and must not
    consist of serial identifiers."""
    min_rows_per_category: int = 5
    """The minimum mean frequency of the categories of a high-cardinality column."""
    min_numbered_rows: int = 20
    """In fewer rows, consecutive integers may be data rather than row numbers."""
    min_numeric_fraction: float = 0.7
    """Text is taken to be misread numbers if this fraction of its labels is numeric."""
    max_category_codes: int = 12
    """Up to this many labels, integers stored as text may be category codes."""

    # Whether the values of a table can be counts.
    min_cells_per_typo: int = 12
    """From this many cells, one non-integer value is taken to be a typo in a table of counts."""
    max_typo_fraction: float = 0.001
    """The fraction of non-integer values that is tolerated in a large table of counts."""
    min_max_count_with_sentinel: int = 4
    """A single negative value may be a sentinel only if the maximum is at least this. Otherwise
    the values may be a scale centred on 0."""
    max_negative_sentinel: int = -9
    """A negative sentinel is -1, or at most this."""
    max_smallest_count: int = 10_000
    """Counts include a value below this. Money in cents does not."""
    max_count: float = 1e15
    """Larger finite values are not counts."""

    # Whether integers are distributed like counts, rather than like ages, scores or ratings.
    min_count_variation: float = 0.3
    """The minimum coefficient of variation of counts."""
    min_count_skewness: float = 0.25
    """The minimum skewness of counts."""
    min_cells_for_skewness: int = 100
    """The pooled skewness of fewer cells is too noisy to rule out counts."""
    min_ties_at_rating_max: int = 4
    """The maximum of a rating scale occurs at least this often."""
    max_rating_z_score: float = 2.2
    """The maximum of a rating scale is within this many standard deviations of the mean."""

    # Whether integer columns, which are not years, all count the same quantity.
    outlier_quantile: float = 0.1
    """Columns are compared without this fraction of them at each extreme."""
    max_column_mean_ratio: float = 20
    """The maximum ratio between the means of similar columns, after adding 1 to each."""
    max_binary_column_fraction: float = 0.2
    """The maximum fraction of two-valued columns among similar columns."""
    min_zero_fraction: float = 0.5
    """In an abundance table of sites by species, the median column has more zeros than this."""
    min_abundance_columns: int = 20
    """The minimum number of columns of an abundance table."""
    min_dispersion_index: float = 0.7
    """The minimum median ratio of variance to mean. It is 1 for Poisson counts."""
    max_smallest_unlabelled_count: int = 100
    """Without year labels, a table of counts includes a value of at most this."""
    min_named_count_columns: int = 8
    """Fewer columns with string names are each assigned their family separately."""

    # The family of a single column.
    min_binary_observations: int = 4
    """With fewer observations, two distinct values do not imply a Bernoulli variable."""
    min_non_gaussian_observations: int = 20
    """With fewer observations, a numeric column that is not binary is Gaussian."""
    min_ceiling_count: int = 3
    """A column is bounded above if its maximum occurs this often, and `min_ceiling_fraction`."""
    min_ceiling_fraction: float = 0.01
    """The minimum fraction of observations at the maximum of a bounded column."""
    max_poisson_mean: float = 10
    """A column of counts in a mixed table has a smaller mean."""
    min_poisson_skewness: float = 0.5
    """A column of counts in a mixed table has a larger skewness."""
    max_poisson_dispersion: float = 4
    """From this ratio of variance to mean, a column of counts is Tweedie rather than Poisson."""
    min_tweedie_skewness: float = 1.5
    """Non-negative values with a larger skewness may be Tweedie rather than Gaussian."""

    # Scale and support.
    max_common_scale_ratio: float = 10
    """Columns with a common effect keep one scale if their standard deviations differ less."""
    min_constant_fraction: float = 0.3
    """A column with one distinct value is constant if this fraction of its rows is observed."""
    support_cap_factor: float = 2
    """Predictions through a log link are capped at this multiple of the observed maximum, or of
    the maximum plus 1 for integers."""


HYPERPARAMETERS = SchemaHyperparameters()
