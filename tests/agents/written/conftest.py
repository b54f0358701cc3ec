"""One real build of the layers, and the commands as a user runs them."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stitch.cli import app

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def stitch():
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"])
        return result.exit_code, json.loads(result.stdout)

    return run


@pytest.fixture(scope="session")
def built_layers(stitch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers") / "build"
    status, report = stitch("build", HERE / "layers_program.py", "-o", folder, "--device", "cpu")
    assert status == 0, report
    return folder
