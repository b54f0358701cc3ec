"""Where the worker puts a call's inputs."""

from unittest.mock import Mock

import pytest
import torch

from stitch.verify.worker.redzones import RedzoneBuffer
from stitch.verify.worker.service import Service
from tests.support import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture
def service(device):
    with torch.enable_grad():  # A service turns autograd off for its process.
        made = Service(Mock(), "cpu")
    made.start(device.type)
    return made


def fill_the_device(monkeypatch):
    monkeypatch.setattr(
        RedzoneBuffer, "dense", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    )


def test_inputs_move_although_there_is_no_room_for_another_copy(service, device, monkeypatch):
    (placed,) = service._place([torch.rand(300, 7, device=device)], moved=False)
    fill_the_device(monkeypatch)
    for _ in range(3):
        stale, values = placed, torch.rand(300, 7, device=device)
        (placed,) = service._place([values], moved=True)
        assert placed.equal(values) and not service._inputs[0][0].damage()
        assert placed.data_ptr() != stale.data_ptr() and (placed.data_ptr() - stale.data_ptr()) % 512 == 0
        assert stale.isnan().any()


@pytest.mark.parametrize("offset, words", [(-1, "1 bytes before the start"), (40, "0 bytes past the end")])
def test_a_shifted_buffer_still_shows_a_stray_write(device, offset, words):
    buffer = RedzoneBuffer(40, device)
    buffer.shift()
    inside = buffer.elements(torch.uint8)
    inside.as_strided((1,), (1,), inside.storage_offset() + offset).zero_()
    assert buffer.damage() == words


@pytest.mark.parametrize("bare, rows", [(False, 301), (True, 300)], ids=["other sizes", "no redzones"])
def test_the_lack_of_memory_is_raised_where_no_shift_can_help(service, device, monkeypatch, bare, rows):
    service.start(device.type, bare)
    service._place([torch.rand(300, 7, device=device)], moved=False)
    fill_the_device(monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        service._place([torch.rand(rows, 7, device=device)], moved=True)
