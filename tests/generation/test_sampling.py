import functools
import math

import pytest
import torch
import transformers

from stitch.runtime.generation import sampling
from stitch.runtime.generation.processors import as_sampling
from stitch.runtime.generation.sampling import NO_TOKEN, Sampler, Sampling, StepInputs
from stitch.toolchain.sampler import compile_sampler
from tests.support import DEVICES, target_for

SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_k": 12, "top_p": 0.7, "min_p": 0.02, "repetition_penalty": 1.6},
]
SEEN = [0, 3, 4, 11]


@functools.cache
def kernel_for(device):
    return compile_sampler(target_for(device).arch, "host" if device == "cpu" else "gpu").read_bytes()


def choose(logits, settings, library, positions=None):
    """The token for each row of `logits`, with its own `settings`."""
    device, count = logits.device, len(logits)
    rows = torch.arange(count, device=device)
    positions = rows % 3 if positions is None else positions.to(device)
    history = rows.new_zeros(count, int(positions.max()) + 2)
    sampler = Sampler(history, logits.shape[1], library)
    for row, each in enumerate(settings):
        sampler.start(row, each, SEEN, frozenset([1, 2, 10**6]))
    results = torch.zeros(count, dtype=torch.int64, pin_memory=logits.is_cuda)
    sampler.sample(logits, StepInputs(rows, positions, rows, rows), count, results, 0)
    written = history[rows, positions + 1].cpu()
    assert ((written == results) | (results == NO_TOKEN)).all() and written.min() >= 0
    return results


def transformers_chances(logits, temperature, top_k=None, top_p=None, min_p=None, repetition_penalty=None):
    kinds = {
        transformers.RepetitionPenaltyLogitsProcessor: repetition_penalty,
        transformers.TemperatureLogitsWarper: temperature,
        transformers.TopKLogitsWarper: top_k,
        transformers.TopPLogitsWarper: top_p,
        transformers.MinPLogitsWarper: min_p,
    }
    processors = transformers.LogitsProcessorList(kind(value) for kind, value in kinds.items() if value)
    chances = processors(torch.tensor([SEEN]), logits[None].clone()).softmax(1)[0].double()
    return chances, as_sampling(processors, True, None)


def assert_distributed_as(tokens, chances):
    """Pearson's test, at a level of about one in a million."""
    counts, expected = torch.bincount(tokens, minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    common = expected >= 10
    counts, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected))
    statistic = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    assert torch.special.gammaincc((int((expected > 0).sum()) - 1) * torch.tensor(0.5), statistic / 2) > 1e-6


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_have_transformers_distribution(settings, varied):
    logits = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 1.5
    chances, own = transformers_chances(logits, **settings)
    assert own == Sampling(**settings)
    penalised = logits.clone()
    penalised[SEEN] = torch.where(
        logits < 0, logits * own.repetition_penalty, logits / own.repetition_penalty
    )[SEEN]
    steps = torch.arange(20_000)[:, None]
    seed, position = (steps, 5) if varied == "seed" else (2**52 + 1, steps)
    tokens = sampling.race(sampling._weights(penalised, own), seed, position)
    assert_distributed_as(tokens, chances)
    with pytest.raises(AssertionError):
        assert_distributed_as(tokens, transformers_chances(logits * 1.3, **settings)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_kernels_draws_have_transformers_distribution(settings):
    logits = torch.randn(128_256, generator=torch.Generator().manual_seed(0)) * 4
    chances, own = transformers_chances(logits, **settings)
    seeded = [own._replace(seed=seed) for seed in range(2000)]
    assert_distributed_as(choose(logits.cuda().repeat(2000, 1), seeded, kernel_for("cuda")), chances)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [
        (40, torch.float32),
        (20_000, torch.bfloat16),
        pytest.param(70_001, torch.float16, marks=pytest.mark.slow),
        pytest.param(600_000, torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_kernel_chooses_as_pytorch_does(device, vocabulary, dtype):
    extremes = [{}, {"repetition_penalty": 50.0}, {"min_length": 9}, {"temperature": 1e-30}]
    extremes += [
        {"temperature": 1.0, name: value} for name, value in (("top_k", 1), ("top_k", 3000), ("top_p", 0.0))
    ]
    settings = [Sampling(**each, seed=2**40 * row + 7) for row, each in enumerate([*SETTINGS, *extremes] * 2)]
    logits = torch.randn(len(settings), vocabulary, generator=torch.Generator().manual_seed(0))
    logits[::2] *= 4
    logits[:, 2:4] += torch.tensor([6.0, 5.0])
    logits[:, 7] = -math.inf
    logits = logits.to(dtype)
    assert torch.equal(
        choose(logits.to(device), settings, kernel_for(device)), choose(logits, settings, None)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_logits_without_a_distribution_give_no_token(device):
    logits = torch.zeros(6, 16)
    logits[0::3, 5], logits[1::3, 6], logits[2::3] = math.nan, math.inf, -math.inf
    settings = [Sampling()] * 3 + [Sampling(temperature=1.0, top_k=4, top_p=0.5)] * 3
    for library in (kernel_for(device), None):
        assert choose(logits.to(device), settings, library).tolist() == [5, 6, 0, *[NO_TOKEN] * 3]
