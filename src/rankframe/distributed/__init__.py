"""All code that uses Dask. Importing this module does not import Dask."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client


def get_active_client() -> Client | None:
    """Return the Client that Dask would compute with, or None for a local scheduler."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler
    from distributed import Client

    # With a Client, the scheduler function is its bound method `get`.
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None
