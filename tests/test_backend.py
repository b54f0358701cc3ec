"""`torch.compile` with stitch as its back end. The name is tried in the test of an installed wheel."""

import gc
import weakref

import pytest
import torch
from torch import nn

from stitch import api, backend
from stitch.backend import FallbackWarning
from stitch.errors import UsageError
from tests.support import DEVICES

pytestmark = pytest.mark.filterwarnings("error::stitch.backend.FallbackWarning")


@pytest.fixture
def builds(monkeypatch):
    """The modules that the back end has built."""
    built, compile_ = [], api.compile
    monkeypatch.setattr(api, "compile", lambda *a, **k: built.append(compile_(*a, **k)) or built[-1])
    torch.compiler.reset()
    return built


def compiled(model, **options):
    quick = {"budget": 0, "timing": False, "profile": False}
    return torch.compile(model, backend=backend.backend, options=quick | options)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(16))
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return (x * self.scale.exp() + self.total).t()


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_model_follows_its_own_weights_and_updates_its_buffers(builds, device):
    x = torch.randn(6, 16, device=device)
    for _ in range(2):
        model, twin = Counting().to(device), Counting().to(device)
        fast = compiled(model)
        for _ in range(2):
            model.load_state_dict({"scale": torch.randn(16)}, strict=False)
            twin.load_state_dict(model.state_dict())
            with torch.no_grad():
                got, expected = fast(x), twin(x)
            torch.testing.assert_close(got, expected, check_stride=True)
            torch.testing.assert_close(model.total, twin.total)
    assert len(builds) == 1 and builds[0].report["verdict"] == "pass"

    weight = weakref.ref(model.scale.untyped_storage())
    del model, fast, got
    torch.compiler.reset()
    gc.collect()
    assert weight() is None


class Foldable(nn.Module):
    """With frozen weights, its batch norm is folded and its two projections are merged."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.norm(self.first(x)).relu()
        return self.gate(hidden) * self.up(hidden)


def packs(build):
    return build.extension.library.packing_step_count > 0


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_way_to_change_a_weight_reaches_the_next_call(builds, device):
    model, x = Foldable().to(device).eval(), torch.randn(5, 8, device=device)
    fast = compiled(model)

    def fused_step():
        with torch.enable_grad():
            model(x).sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()

    def new_statistics():
        model.norm.train()(3 * x + 1)
        model.eval()

    def in_inference_mode():
        with torch.inference_mode():
            model.up.bias.add_(1)

    changes = [
        lambda: model.gate.weight.data.mul_(2),
        fused_step,
        new_statistics,
        in_inference_mode,
        lambda: setattr(model.up.weight, "data", torch.randn(8, 8, device=device)),
        lambda: setattr(model.up.weight, "data", model.up.weight.data.t()),
        lambda: model.up.weight.data.add_(1),
        lambda: setattr(model.gate.bias, "data", torch.randn(9, device=device)[1:]),
        lambda: model.gate.bias.data.add_(1),
    ]
    with torch.no_grad():
        last = fast(x)
        for change in changes:
            change()
            assert not torch.allclose(model(x), last, atol=1e-2)
            torch.testing.assert_close(last := fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert builds and not any(map(packs, builds))


@pytest.mark.slow
@pytest.mark.parametrize("by_inductor", [False, True])
def test_weights_are_packed_when_they_are_declared_frozen(builds, by_inductor):
    model, x = Foldable().eval(), torch.randn(5, 8)
    with torch.no_grad(), torch._inductor.config.patch(freezing=by_inductor):
        fast = compiled(model) if by_inductor else compiled(model, freezing=True)
        torch.testing.assert_close(fast(x), model(x))
    assert [packs(build) for build in builds] == [True]


@pytest.mark.slow
def test_tensors_with_static_addresses_are_read_and_updated_in_the_model(builds):
    model, twin, x = Counting(), Counting(), torch.randn(6, 16)
    for tensor in (model.scale, model.total):
        torch._dynamo.mark_static_address(tensor, guard=True)
    fast = compiled(model)
    for _ in range(2):
        model.scale.data.normal_()
        twin.load_state_dict(model.state_dict())
        with torch.no_grad():
            torch.testing.assert_close((fast(x), model.total), (twin(x), twin.total))
    assert len(builds) == 1


@pytest.mark.slow
def test_a_build_is_for_the_tf32_switches_of_its_calls(builds, monkeypatch):
    fast, x = compiled(lambda x: x.sin()), torch.randn(4)
    for allowed in (True, False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        fast(x)
    assert len(builds) == 2


@pytest.mark.slow
def test_sizes_that_vary_share_a_build_up_to_a_power_of_two(builds):
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.GELU()).eval()
    fast = compiled(lambda x: model(x).view(x.shape[0], 2, 4) / x.shape[0])
    counts = []
    for rows in (3, 12, 9, 16, 17):
        x = torch.randn(rows, 16)
        with torch.inference_mode():
            torch.testing.assert_close(fast(x), model(x).view(rows, 2, 4) / rows)
        counts.append(len(builds))
    assert counts == [1, 2, 2, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_an_unsupported_op_and_a_branch_on_values_stay_in_pytorch(builds, device):
    def model(x):
        y = torch.linalg.eigvals(x[:, :4].tanh()).abs().sort()[0]
        return y + 1 if y.sum() > 0 else y - 1

    x = torch.randn(4, 16, device=device)
    with pytest.warns(
        FallbackWarning, match=r"Left in PyTorch: linalg_eig .* test_backend.py:\d+: y = torch.linalg"
    ):
        torch.testing.assert_close(compiled(model)(x), model(x))
    assert [len(build.report["fallbacks"]) for build in builds] == [1, 0]


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda x: x.sin().view(torch.int32), "cannot compile"),
        (lambda x: (x.sin(), x[1:].view_as(x[1:].cos())), "a view of an input"),
    ],
)
def test_a_graph_that_cannot_be_built_is_named_once_with_its_cost(builds, model, why):
    fast, x = compiled(model), torch.randn(4, 16)
    with pytest.warns(FallbackWarning, match=rf"(?s)first call took .*test_backend.py.*{why}"):
        fast(x)
    torch.testing.assert_close(fast(x), model(x))
    assert not builds


def test_a_misspelt_option_is_named(builds):
    with pytest.raises(UsageError, match="Did you mean budget"):
        compiled(lambda x: x.sin(), budgit=1)(torch.randn(4))
