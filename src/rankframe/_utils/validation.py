"""Validation of the arguments that all estimators and functions have in common."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from rankframe._utils.messages import Option
from rankframe.errors import InputError

SEED_UPPER_BOUND = 2**31


def check_option(
    name: str,
    value: Any,
    choices: tuple[str | None, ...] = (),
    *,
    minimum: float | None = None,
    exclusive_minimum: float | None = None,
    exclusive_maximum: float | None = None,
    is_integer: bool = False,
    is_finite: bool = True,
) -> None:
    """Raise `InputError` unless `value` is one of `choices` or a number within the bounds.

    Numbers are accepted only if `minimum` or `exclusive_minimum` is set. Booleans never are.
    """
    if isinstance(value, str | None) and value in choices:
        return
    alternatives = [repr(choice) for choice in choices]
    if minimum is not None or exclusive_minimum is not None:
        if (
            _is_number(value, is_integer=is_integer)
            and (value >= minimum if exclusive_minimum is None else value > exclusive_minimum)
            and (exclusive_maximum is None or value < exclusive_maximum)
            and not (is_finite and math.isinf(value))
        ):
            return
        number_type = "an integer" if is_integer else "a number"
        bounds = _describe_bounds(minimum, exclusive_minimum, exclusive_maximum)
        alternatives.insert(0, f"{number_type} {bounds}")
    raise InputError(f"{name} must be {' or '.join(alternatives)}, not {value!r}.")


def _is_number(value: object, *, is_integer: bool) -> bool:
    """Booleans are excluded, although `bool` is a subclass of `int`."""
    return isinstance(value, Integral if is_integer else Real) and not isinstance(value, bool)


def _describe_bounds(
    minimum: float | None, exclusive_minimum: float | None, exclusive_maximum: float | None
) -> str:
    if exclusive_minimum is None:
        description = f"of at least {minimum:g}"
    else:
        description = f"above {exclusive_minimum:g}"
    if exclusive_maximum is not None:
        description += f" and below {exclusive_maximum:g}"
    return description


def check_n_jobs(n_jobs: object) -> None:
    """Raise `InputError` unless `n_jobs` is None or a non-zero integer."""
    if n_jobs is None:
        return
    if not _is_number(n_jobs, is_integer=True) or n_jobs == 0:
        raise InputError(
            Option("n_jobs", n_jobs),
            " is not valid: it must be a non-zero integer. Use 1 or more, or -1 for all CPU cores.",
        )


def derive_seed(random_state: int | np.random.Generator | np.random.RandomState | None) -> int:
    """Return an integer `random_state` unchanged, or draw a seed from a generator.

    As in scikit-learn, None means NumPy's global generator.
    """
    if random_state is None:
        return int(np.random.randint(SEED_UPPER_BOUND))  # noqa: NPY002
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(SEED_UPPER_BOUND))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(SEED_UPPER_BOUND))
    check_option("random_state", random_state, (None,), minimum=0, is_integer=True)
    return int(random_state)
