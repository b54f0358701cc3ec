from unittest.mock import Mock

import pytest
import torch

from stitch.verify.worker import library


@pytest.mark.parametrize(("us", "repeats"), [(0.0, 50), (100.0, 50), (5000.0, 10), (400_000.0, 3)])
def test_a_slow_library_is_timed_fewer_times(monkeypatch, us, repeats):
    extension = Mock(time_steps=Mock(return_value={"first": us / 2, "second": us / 2}))
    monkeypatch.setattr(library, "Extension", Mock(return_value=extension))
    monkeypatch.setattr(library, "Manifest", Mock())
    runner = library.LibraryRunner(torch.device("cpu"), False, "library.so", "{}")
    assert sum(runner.time_steps([]).values()) == us
    assert extension.time_steps.call_args.args == ([], repeats)
