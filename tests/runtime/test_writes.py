import torch

from stitch.runtime.writes import WriteWatch


def test_each_watch_sees_a_write_and_the_tensor_stays_where_it_is():
    weight = torch.nn.Parameter(torch.ones(8))
    address, view = weight.data_ptr(), weight.data[2:]
    first = WriteWatch([weight])
    assert weight.sum() == 8 and not first.was_written()
    view.zero_()
    second = WriteWatch([weight])
    assert first.was_written() and not second.was_written()
    assert weight.data_ptr() == address


def test_memory_that_others_can_write_unseen_counts_as_written():
    exposed = torch.ones(8)
    for tensor in (exposed, torch.from_numpy(exposed.numpy()), torch.ones(8).share_memory_()):
        assert WriteWatch([tensor]).was_written()
