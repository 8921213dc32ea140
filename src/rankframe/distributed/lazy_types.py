"""The types of lazy results, for annotations in packages that do not import Dask."""

import dask.array as da
import dask.dataframe as dd

type DaskArray = da.Array
type DaskFrame = dd.DataFrame
