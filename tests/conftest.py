import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner


@pytest.fixture(scope="session")
def dask_client():
    """A real cluster of two worker processes on loopback."""
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address=None,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def command(tmp_path, monkeypatch):
    """A function that runs `rankframe NAME ARGUMENTS --out out` in a temporary directory.

    It saves frames among the arguments as CSV files, asserts the exit code unless `code` is None,
    and returns the output. The pages of `impute` and `regress` are left empty, to save time.
    """
    from rankframe.cli import app

    monkeypatch.chdir(tmp_path)
    for module in ("imputation", "regression"):
        monkeypatch.setattr(f"rankframe.report.{module}.render_report", lambda *_, **__: "")

    def run_command(name, *arguments, code=0):
        command_line = [name]
        for index, argument in enumerate(arguments):
            if isinstance(argument, pd.DataFrame):
                file_name = f"table{index}.csv"
                argument.to_csv(file_name, index=argument.index.name is not None)
                command_line.append(file_name)
            else:
                command_line.append(str(argument))
        shutil.rmtree("out", ignore_errors=True)
        result = CliRunner().invoke(app, [*command_line, "--out", "out"], catch_exceptions=False)
        if code is not None:
            assert result.exit_code == code, result.output
        return result.output

    return run_command
