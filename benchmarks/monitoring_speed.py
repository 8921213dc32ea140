"""`rf.trends` with defaults, beside rtrim with serial correlation, where R has it.

python benchmarks/monitoring_speed.py
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import yardstick
from common import list_available_tables, run_r, time_call
from features import simulate_species

import rankframe as rf

SCRIPT = """
counts <- read.csv("{path}")
species <- if (is.null(counts$species)) list(counts) else split(counts, counts$species)
run <- function() system.time(for (one in species) suppressWarnings({{
  fit <- trim(count ~ site + year, one, model = 3, overdisp = TRUE, serialcor = TRUE)
  totals(fit); index(fit); overall(fit)
}}))[3]
cat(median(replicate(3, run())))
"""
FITS = """
counts <- read.csv("{path}")
cat(system.time(for (one in split(counts, counts$species)) try(suppressWarnings(
  trim(count ~ site + year, one, model = 3, overdisp = TRUE, serialcor = {serial})
), silent = TRUE))[3])
"""


def main():
    for name in list_available_tables("skylark", "crested_tit", "swiss_tits", "flemish_waterfowl"):
        path = yardstick.DATA / f"{name}.csv"
        counts = pd.read_csv(path)
        our_seconds = time_call(lambda counts=counts: rf.trends(counts), 7)[0]
        peer = run_r("rtrim", SCRIPT.format(path=path))
        comparison = (
            f"rtrim {float(peer):.2f} s, {float(peer) / our_seconds:.1f}x" if peer else "no rtrim"
        )
        print(f"{name}: {our_seconds:.3f} s; {comparison}")


def benchmark_scheme():
    """The whole command, with every report, beside rtrim's fits alone."""
    with TemporaryDirectory() as directory:
        simulate_species(300).to_csv(path := Path(directory, "counts.csv"), index=False)
        command = [
            sys.executable,
            "-m",
            "rankframe",
            "trends",
            path,
            "--out",
            Path(directory, "out"),
        ]
        our_seconds = time_call(lambda: subprocess.run(command, check=True, capture_output=True))[0]
        for serial in ("TRUE", "FALSE"):
            if peer := run_r("rtrim", FITS.format(path=path, serial=serial)):
                print(
                    f"300 species: {our_seconds:.1f} s; "
                    f"rtrim, serialcor = {serial}, {float(peer):.1f} s"
                )


if __name__ == "__main__":
    main()
    benchmark_scheme()
