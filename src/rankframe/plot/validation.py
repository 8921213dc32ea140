"""Validation of the result that is passed to a plot function."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from matplotlib.axes import Axes

from rankframe.errors import InputError


def require_result[Plot: Callable[..., Axes]](
    attribute: str, description: str
) -> Callable[[Plot], Plot]:
    """Make a plot function raise `InputError` unless its first argument has `attribute`.

    Unlike `isinstance`, this also rejects an unfitted estimator, and imports no result class.

    Args:
        attribute: An attribute that identifies the expected type of result.
        description: The expected result, for the error message.
    """

    def decorate(plot: Any) -> Any:
        @wraps(plot)
        def validate_and_plot(result: object, /, *args: Any, **kwargs: Any) -> Axes:
            if not hasattr(result, attribute):
                raise InputError(
                    f"{plot.__name__} plots {description}, not this {type(result).__name__}."
                )
            return plot(result, *args, **kwargs)

        return validate_and_plot

    return decorate


require_fitted_loris = require_result("interaction_", "a fitted Loris")
