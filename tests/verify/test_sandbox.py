"""The sandbox is off only where the user says so."""

import json
from contextlib import closing

import pytest
import torch
from typer.testing import CliRunner

from stitch.cli import app
from stitch.errors import HarnessError
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.session import Session
from stitch.workers.process import NO_SANDBOX, Launch, Process, is_secret, sandbox_is_on


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_worker_that_cannot_start_is_not_tried_again_unconfined(monkeypatch, device):
    monkeypatch.delenv(NO_SANDBOX, raising=False)
    with (
        Workers(device, Launch("no_such_module")) as workers,
        closing(Session(workers, torch.device(device))) as session,
    ):
        with pytest.raises(HarnessError, match="could not start") as caught:
            session.start()
        assert (
            workers.launch.confined and "--no-sandbox" in caught.value.fix and NO_SANDBOX in caught.value.fix
        )


def test_the_variable_turns_it_off(monkeypatch):
    monkeypatch.setenv(NO_SANDBOX, "1")
    process = Process(Launch("no_such_module"))
    process.stop()
    assert process.start.scratch and not process.start.protections


def test_the_flag_turns_it_off_for_one_command_and_the_report_says_so(monkeypatch):
    monkeypatch.delenv(NO_SANDBOX, raising=False)
    notes = [
        json.loads(CliRunner().invoke(app, ["score", "--json", *flags]).stdout)["notes"]
        for flags in (["--no-sandbox"], [])
    ]
    assert "sandbox was off" in notes[0][0] and not notes[1] and sandbox_is_on()


def test_names_of_secrets_are_known_in_any_case():
    assert all(map(is_secret, ["HF_TOKEN", "cuda_license_key", "DATABASE_URL", "https_proxy", "DB_PASSWD"]))
    assert not any(map(is_secret, ["PATH", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"]))
