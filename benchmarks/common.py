"""What the benchmarks share: the data directory, timing, and the way to reach R."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from yardstick import DATA

OUTPUT = Path(__file__).parent / "output"
IMAGES = Path(__file__).parents[1] / "docs" / "images"
RSCRIPT = os.environ.get("RSCRIPT") or shutil.which("Rscript")


def list_available_tables(*names):
    """Those of these tables that are in the data directory, naming the others."""
    absent_names = [name for name in names if not (DATA / f"{name}.csv").exists()]
    if absent_names:
        print(
            f"Skipped: {', '.join(absent_names)}. Set RANKFRAME_DATA to a directory that has them."
        )
    return [name for name in names if name not in absent_names]


def time_call(function, repeats=1):
    """The median seconds of `function()`, and its last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)[repeats // 2], result


def run_r(package, script):
    """What an R script prints, or None, with a message, where the package is not installed."""
    if RSCRIPT:
        results = subprocess.run([RSCRIPT, "-e", f"library({package})"], capture_output=True)
        if results.returncode == 0:
            code = f"suppressMessages(library({package})); {script}"
            process = subprocess.run(
                [RSCRIPT, "-e", code], capture_output=True, text=True, check=True
            )
            return process.stdout
    print(f"R's {package} is not installed, so it is not timed. Set RSCRIPT to an R that has it.")
    return None


def run_r_with_arrays(package, arrays, script):
    """Run a script that reads `arrays` by name, sets `seconds`, and puts vectors in `out`."""
    with tempfile.TemporaryDirectory() as directory:
        reads = ""
        for name, array in arrays.items():
            np.asarray(array, dtype=float).ravel(order="F").tofile(Path(directory) / name)
            reads += f"{name} <- readBin('{directory}/{name}', 'double', {array.size}); "
        writes = f"for (k in names(out)) writeBin(as.double(out[[k]]), file.path('{directory}', k))"
        writes += "; cat('', seconds)"
        output = run_r(package, f"{reads}{script}; {writes}")
        if output is None:
            return None, None
        return float(output.split()[-1]), {
            path.name: np.fromfile(path)
            for path in Path(directory).iterdir()
            if path.name not in arrays
        }
