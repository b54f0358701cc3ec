"""Calls of a loaded build. The shim captures and replays graphs too, so most of these run on both devices."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stitch
from stitch.errors import UsageError
from stitch.runtime.native import IndexFault
from tests.runtime.handmade import TABLE, WIDTH, Tally, example

MODEL = Tally()


def expected_y(x, index):
    return (x.cpu() * 2 * MODEL.scale + MODEL.table[index.cpu()]).detach().to(x.device)


def assert_call_is_right(fast, x, index, total):
    y, before = expected_y(x, index), total.clone()
    result = fast(x, index, total)
    torch.testing.assert_close(result["y"], y)
    torch.testing.assert_close(total, before + y)
    return result


def off_by(elements, tensor):
    padded = tensor.new_empty(tensor.numel() + elements)
    return padded[elements:].view_as(tensor).copy_(tensor)


def test_a_replay_sees_new_values_at_the_same_addresses(fast, device):
    inputs, outputs = example(3, device), [torch.empty(shape, device=device) for shape in ((3, WIDTH), 1, 4)]
    for seed in range(5):
        for tensor, fresh in zip(inputs, example(3, device, seed), strict=True):
            tensor.copy_(fresh)
        draw = torch.rand(4, device=device)
        y, calls, noise = fast.extension.run(inputs, draws=[draw], outputs=outputs)
        torch.testing.assert_close(y, expected_y(*inputs[:2]))
        assert y is outputs[0] and calls == seed + 1 and torch.equal(noise, draw)


def test_later_calls_leave_outputs_alone_through_more_addresses_than_graphs(fast, device):
    calls = []
    for seed in range(40):
        x, index, total = example(7, device, seed)
        # At 16 bytes past a 32-byte boundary, `multiply` takes two kernels, so a graph cannot move there.
        x = off_by(4, x) if seed % 3 == 0 else x
        given = [torch.rand(4, device=device)], [torch.empty(n, device=device) for n in (x.shape, 1, 4)]
        fast.extension.run([x, index, total], *given)
        given[1][0].zero_()
        calls.append((x, index, total, given, fast.extension.run([x, index, total], *given)))
    for count, (x, index, _, _, result) in enumerate(calls, 1):
        torch.testing.assert_close(result[0], expected_y(x, index))
        assert result[1] == 2 * count


def test_sizes_change_over_the_whole_range_and_past_the_graph_cache(fast, device, monkeypatch):
    monkeypatch.setattr("stitch.runtime.extension.MOST_SHAPES", 100)
    for rows in (3, 0, 1, *range(260), 5000, 3):
        for seed in range(3):
            assert_call_is_right(fast, *example(rows, device, seed))
    assert len(fast.extension._shapes) == 100


def test_any_strides_and_alignment_are_accepted_also_for_a_mutated_input(fast, device):
    x, index, total = example(6, device)
    assert_call_is_right(fast, x.T.contiguous().T, index, total.T.contiguous().T)
    assert_call_is_right(fast, off_by(1, x), off_by(1, index), off_by(3, total))
    assert_call_is_right(fast, x[:1].expand(6, WIDTH), index, total)
    assert_call_is_right(fast, torch._neg_view(x), index, total)
    interleaved = torch.stack([x, total], dim=1)
    assert_call_is_right(fast, interleaved[:, 0], index, interleaved[:, 1])


def test_autograd_learns_that_an_input_was_overwritten(fast, device):
    x, index, total = example(2, device)
    loss = (torch.ones_like(total, requires_grad=True) * total).sum()
    fast(x, index, total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mutated_input_that_shares_memory_is_refused_untouched(fast, device):
    x, index, total = example(6, device)
    before = x.clone()
    for read, written in ((x, x), (x[:4], x[2:]), (x[::2], x[2:5])):
        with pytest.raises(UsageError, match="total, which shares memory with x"):
            fast(read, index, written)
    with pytest.raises(UsageError, match="expanded"):
        fast(x, index, total[:1].expand(6, WIDTH))
    assert torch.equal(x, before) and fast.state_dict()["calls"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, index, total: (x.double(), index, total), "x must be float32"),
        (lambda x, index, total: (x[:2], index, total), "total must be .* with rows = 2"),
        (lambda x, index, total: example(5001, x.device), "rows is 5001, outside its range"),
        (lambda x, index, total: (x.to("meta"), index, total), "x is on meta"),
        (lambda x, index, total: (x.to_sparse(), index, total), "to_dense"),
        (lambda x, index, total: (x, index), "length 3"),
    ],
)
def test_a_wrong_call_is_refused_before_any_launch(fast, device, change, message):
    inputs = example(3, device)
    fast(*inputs)
    with pytest.raises(UsageError, match=message):
        fast(*change(*inputs))
    assert fast(*inputs)["calls"] == 2


def test_draws_are_fresh_and_follow_the_seed(fast, device):
    torch.manual_seed(1)
    first, second = (fast(*example(1, device))["noise"] for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(first, torch.rand(4, device=device)) and not torch.equal(first, second)


def test_state_belongs_to_an_instance(fast, device):
    def call(module):
        return module(*example(2, device))["calls"].item()

    assert [call(fast), call(fast)] == [1, 2]
    twin = fast.fork()
    assert [call(twin), call(fast)] == [1, 3]
    fast.reset()
    assert [call(fast), call(twin)] == [1, 2]
    own, shared = (module.extension.store.resident["table"] for module in (fast, twin))
    assert own.data_ptr() == shared.data_ptr()


def test_an_index_out_of_range_is_reported_once(fast, device):
    x, index, total = example(2, device)
    with pytest.raises(IndexFault, match="out of range"):
        fast(x, index + TABLE, total)
        fast.check()
    assert_call_is_right(fast, x, index, total)
    fast.check()


def test_steps_run_alone_directly_and_timed(fast, device):
    extension = fast.extension
    scale, doubled = torch.randn(WIDTH, device=device), torch.empty(WIDTH, device=device)
    extension.run_step("pack", [scale, doubled], {"rows": 3})
    assert torch.equal(doubled, 2 * scale)
    extension.run_step("pick", [scale, torch.tensor([2], device=device), doubled[1:]], {"rows": 3})
    assert doubled[1] == scale[2]
    with pytest.raises(UsageError, match="a buffer for each value"):
        extension.run_step("pack", [scale], {"rows": 3})

    inputs = example(3, device)
    torch.testing.assert_close(extension.run_direct(inputs)[0], expected_y(*inputs[:2]))
    times = extension.time_steps(inputs, repeats=4)
    assert list(times) == ["multiply", "pick", "finish"] and min(times.values()) > 0
    assert extension.state()["calls"] == 6


@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_many_threads_share_a_module(fast, device, own_streams):
    if own_streams and device == "cpu":
        pytest.skip("the CPU has no streams")

    def serve(thread):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            for call in range(40):
                assert_call_is_right(
                    fast, *example(1 + (thread + call // 10) * 37, device, thread * 100 + call)
                )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))


def test_raw_weights_leave_the_device_and_deletion_frees_the_rest(tally_for, device):
    fast = stitch.load(tally_for(device), device=device)
    fast(*example(3, device))
    resident = fast.extension.store.resident
    assert sorted(resident) == ['scale "doubled" é', "table"]
    (context,) = fast.extension._contexts.values()
    alive = [weakref.ref(item) for item in (*resident.values(), context, context.arena, context.instance)]
    gc.disable()
    try:
        del fast, resident, context
        assert [reference() for reference in alive] == [None] * len(alive)
    finally:
        gc.enable()


def test_a_module_made_in_inference_mode_works_outside_it(tally_for, device):
    with torch.inference_mode():
        fast = stitch.load(tally_for(device), device=device)
        inputs = example(2, device)
        assert_call_is_right(fast, *inputs)
    fast.reset()
    fast.load_state_dict(MODEL.state_dict())
    assert assert_call_is_right(fast, *example(2, device))["calls"] == 1


@pytest.fixture
def on_gpu(tally_for):
    return stitch.load(tally_for("cuda"), device="cuda")


@pytest.mark.gpu
def test_a_call_waits_for_its_own_stream_and_not_on_the_host(on_gpu):
    x, index, total = example(100, "cuda")
    fresh, side = example(100, "cuda", 5)[0], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(4):
            on_gpu(x, index, total)
        torch.cuda._sleep(1_000_000_000)
        x.copy_(fresh)
        result = on_gpu(x, index, total)
        assert not side.query()
    side.synchronize()
    torch.testing.assert_close(result["y"], expected_y(fresh, index))


@pytest.mark.gpu
def test_the_callers_graph_stays_valid_through_other_sizes_and_new_weights(on_gpu):
    x, index, total = example(9, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = on_gpu(x, index, total)
    for replays, rows in enumerate((9, 4000, 2), 1):
        on_gpu(*example(rows, "cuda"))
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result["y"], expected_y(x, index))
        assert result["calls"] == 2 * replays

    other = Tally(seed=3).cuda()
    on_gpu.load_state_dict(other.state_dict())
    graph.replay()
    torch.testing.assert_close(result["y"], other(x, index, total)["y"])


@pytest.mark.gpu
def test_gpu_memory_is_flat_and_returns_on_deletion(tally_for):
    inputs = example(2000, "cuda")
    gc.collect()
    at_start = torch.cuda.memory_allocated()
    fast = stitch.load(tally_for("cuda"), device="cuda")
    fast(*inputs)
    warm = torch.cuda.memory_allocated()
    for _ in range(2000):
        fast(*inputs)
    assert torch.cuda.memory_allocated() == warm
    del fast
    assert torch.cuda.memory_allocated() == at_start


@pytest.mark.gpu
def test_a_build_runs_on_a_gpu_that_is_not_the_current_one(tally_for):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    fast = stitch.load(tally_for("cuda"), device=1)
    for _ in range(3):
        assert_call_is_right(fast, *example(3, "cuda:1"))
    assert torch.cuda.current_device() == 0
