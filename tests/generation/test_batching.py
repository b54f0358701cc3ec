import contextlib
import copy
import gc
import itertools
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stitch
from stitch.errors import ProgramError, UsageError
from stitch.runtime.generation.lookup import PromptLookup
from stitch.runtime.generation.runner import Runner
from stitch.runtime.generation.sampling import Sampling
from stitch.runtime.generation.scheduler import Limits, Scheduler
from stitch.runtime.generation.sequence import Job, Sequence
from tests.generation.builds import BATCH, CHUNK, PAGES, Recorder, expected_of, mask_of, shared_build
from tests.support import DEVICES


@pytest.fixture(params=DEVICES)
def built(request):
    return shared_build("paged", request.param)


@pytest.fixture
def model(built):
    return built[0]


@pytest.fixture
def lm(built):
    """One with a cache of its own, which must be whole again at the end."""
    lm = stitch.CausalLM(built[1].fork())
    yield lm
    wait_until(lambda: not lm._owner.engine.is_busy)
    scheduler = lm._owner.engine.scheduler
    assert scheduler.pool.available == PAGES and not scheduler.running and not scheduler.waiting


@pytest.fixture
def steps(monkeypatch):
    """For each step, the positions that it takes of each of its sequences."""
    seen, launch = [], Runner.launch

    def recording(runner, step):
        seen.append([range(span.start, span.end) for span in step.spans])
        return launch(runner, step)

    monkeypatch.setattr(Runner, "launch", recording)
    return seen


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def prompt(length, seed=0):
    return torch.randint(1, 96, (1, length), generator=torch.Generator().manual_seed(seed))


def assert_follows(model, lm, tokens, **settings):
    found = lm.generate(tokens, mask_of(tokens), **settings)
    assert torch.equal(found, expected_of(model, tokens, **settings))
    return found.cpu()


class Pause:
    """A logits processor that holds its call, with its rows and pages, until it is let go."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, input_ids, scores):
        self.reached.set()
        assert self.released.wait(60)
        return scores


def test_a_long_prompt_is_chunked_and_padding_is_never_computed(model, lm, steps):
    prompts = torch.cat([prompt(170), torch.nn.functional.pad(prompt(3), (167, 0))])
    assert_follows(model, lm, prompts, max_new_tokens=3)
    assert steps[:3] == [[range(CHUNK)], [range(CHUNK, 128)], [range(128, 170), range(3)]]
    assert [sum(map(len, step)) for step in steps[3:]] == [2, 2]


def test_a_chats_next_turn_starts_from_the_cached_pages(model, lm, steps):
    first = assert_follows(model, lm, prompt(120), max_new_tokens=12)
    steps.clear()
    assert_follows(model, lm, torch.cat([first, prompt(5, seed=1)], 1), max_new_tokens=3)
    assert steps[0] == [range(128, 137)]

    steps.clear()
    first[0, 70] += 1
    assert_follows(model, lm, first[:, :100], max_new_tokens=2)
    assert steps[0] == [range(64, 100)]


def test_a_call_that_comes_again_ends_its_prompts_with_the_same_steps():
    scheduler = Scheduler(Limits(rows=2, length=1000, pages=60, tokens=512, outputs=8))

    def steps_of(*prompts):
        job = Job([Sequence(list(tokens), len(tokens) + 1, Sampling()) for tokens in prompts], streams=False)
        scheduler.waiting.append(job)
        scheduler.admit()
        steps = [scheduler.note(step) or step.spans for step in iter(scheduler.next_step, None)]
        scheduler.cancel(job)
        return [[(span.start, span.end) for span in spans] for spans in steps]

    assert steps_of(range(700)) == [[(0, 512)], [(512, 700)]]
    assert steps_of(range(700)) == [[(512, 700)]]
    assert steps_of(range(701)) == steps_of(range(701)) == [[(640, 701)]]
    pair = (range(1, 401), [*range(64), *range(300)])
    assert steps_of(*pair) == steps_of(*pair) == [[(0, 400), (64, 176)], [(176, 364)]]


def test_with_recurrent_state_every_token_runs_once_and_none_is_guessed():
    scheduler = Scheduler(Limits(rows=2, length=1000, pages=60, tokens=512, outputs=8, is_recurrent=True))
    for _ in range(2):
        job = Job([Sequence([1, 2] * 100, 203, Sampling(), lookup=PromptLookup(4, 2))], streams=False)
        scheduler.waiting.append(job)
        scheduler.admit()
        ran = []
        for step in iter(scheduler.next_step, None):
            scheduler.note(step)
            scheduler.accept(span := step.sampled[0], [1])
            ran.append((span.start, span.end))
        assert ran == [(0, 200), (200, 201), (201, 202)]


@pytest.mark.parametrize("change", ["weights", "reset", "call"])
def test_cached_pages_are_forgotten_when_they_go_stale(built, lm, change):
    model, tokens = copy.deepcopy(built[0]), prompt(70)
    before = lm.generate(tokens, max_new_tokens=6)
    original = lm.module.state_dict()
    try:
        if change == "weights":
            model.model.layers[0].self_attn.v_proj.weight.data.neg_()
            lm.module.load_state_dict({f"model.{key}": value for key, value in model.state_dict().items()})
        elif change == "reset":
            lm.module.reset()
        else:
            slots = torch.arange(64, device=model.device)
            lm.module(
                slots.new_ones(BATCH, 200), slots.new_zeros(BATCH, 4), slots * 0, slots, slots, slots[:1]
            )
        assert torch.equal(assert_follows(model, lm, tokens, max_new_tokens=6), before.cpu()) == (
            change != "weights"
        )
    finally:
        lm.module.load_state_dict(original)


def test_requests_from_many_threads_share_steps_and_get_their_own_tokens(model, lm, steps):
    def call(number):
        settings = {"max_new_tokens": 5 + number % 7 * 4, "eos_token_id": 10 + number}
        settings |= [{}, {"no_repeat_ngram_size": 2}, {"repetition_penalty": 1.4}][number % 3]
        shared = prompt(64) if number % 4 == 0 else prompt(0)
        return torch.cat([shared, prompt(1 + number * 17 % 90, seed=number)], 1), settings

    calls = [call(number) for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda call: lm.generate(call[0], **call[1]).tolist(), calls))
    assert found == [expected_of(model, tokens, **settings).tolist() for tokens, settings in calls]
    assert max(map(len, steps)) > 1


def test_a_full_cache_makes_a_call_wait_and_a_slow_caller_holds_up_no_other(model, lm):
    pause = Pause()
    with ThreadPoolExecutor(2) as pool:
        holding = pool.submit(lm.generate, prompt(195), max_new_tokens=2, logits_processor=[pause])
        assert pause.reached.wait(60)
        assert_follows(model, lm, prompt(100, seed=1), max_new_tokens=4)
        waiting = pool.submit(lm.generate, prompt(140, seed=2), max_new_tokens=4)
        wait_until(lambda: lm._owner.engine.scheduler.waiting)
        assert not waiting.done()
        pause.released.set()
        assert torch.equal(holding.result(), expected_of(model, prompt(195), max_new_tokens=2))
        assert torch.equal(waiting.result(), expected_of(model, prompt(140, seed=2), max_new_tokens=4))


def test_a_call_that_can_never_fit_is_refused(lm):
    with pytest.raises(UsageError, match="cache_tokens"):
        lm.generate(prompt(5).repeat(3, 1), max_new_tokens=150)


def test_a_cancelled_call_harms_no_other(model, lm):
    class Leaves(Recorder):
        def put(self, tokens):
            self.append(tokens)
            if len(self) == 3:
                raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lm.generate, prompt(9), max_new_tokens=40)
        with pytest.raises(KeyboardInterrupt):
            lm.generate(prompt(20, seed=1), max_new_tokens=170, streamer=Leaves())
        assert torch.equal(other.result(), expected_of(model, prompt(9), max_new_tokens=40))


def test_a_call_that_meets_a_nan_fails_alone_and_its_pages_serve_again(model, lm):
    original = lm.module.state_dict()
    broken = {key: value.clone() for key, value in original.items()}
    broken["model.model.embed_tokens.weight"][0] = torch.nan
    poisoned = torch.zeros(1, 100, dtype=torch.int64)
    try:
        lm.module.load_state_dict(broken)
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(lm.generate, prompt(9), max_new_tokens=12)
            with pytest.raises(ProgramError, match="NaN"):
                lm.generate(poisoned, poisoned + 1, do_sample=True, max_new_tokens=5)
            assert torch.equal(other.result(), expected_of(model, prompt(9), max_new_tokens=12))
        assert_follows(model, lm, prompt(10).repeat(3, 1), max_new_tokens=60, suppress_tokens=[0])
    finally:
        lm.module.load_state_dict(original)


@pytest.mark.parametrize(("number", "error"), [(0, KeyboardInterrupt), (0, MemoryError), (2, MemoryError)])
def test_the_engine_outlives_a_step_that_fails(model, lm, monkeypatch, number, error):
    launch, numbers = Runner.launch, itertools.count()

    def failing(runner, step):
        if next(numbers) == number:
            raise error
        return launch(runner, step)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Runner, "launch", failing)
        lm.generate(prompt(70), max_new_tokens=3)
    assert_follows(model, lm, prompt(70), max_new_tokens=3)


def test_prompt_lookup_gives_greedy_tokens_in_fewer_steps(model, lm, steps):
    tokens = expected_of(model, prompt(4), max_new_tokens=100).cpu()
    expected = expected_of(model, tokens, max_new_tokens=90)
    assert torch.equal(lm.generate(tokens, max_new_tokens=90, prompt_lookup_num_tokens=5), expected)
    assert len(steps) < 90 and any(len(step[0]) == 6 for step in steps)

    end = {"eos_token_id": int(expected[0, -9]), "max_new_tokens": 90}
    pair = torch.cat([tokens, tokens.flip(1)])[:, -30:]
    found = lm.generate(pair, mask_of(pair), prompt_lookup_num_tokens=9, pad_token_id=0, **end)
    assert torch.equal(found, expected_of(model, pair, **end))


def test_deleting_the_model_frees_its_cache(built):
    lm = stitch.CausalLM(built[1].fork())
    lm.generate(prompt(3), max_new_tokens=2)
    cache = weakref.ref(next(iter(lm.module.extension.state().values())))
    del lm
    wait_until(lambda: gc.collect() >= 0 and cache() is None)


@pytest.mark.slow
def test_a_storm_of_calls_that_share_prefixes_leave_early_and_look_ahead(model, lm):
    class Leaves(Recorder):
        def put(self, tokens):
            self.append(tokens)
            if len(self) == 4:
                raise InterruptedError

    def call(number):
        chance = random.Random(number)
        tokens = prompt(140, seed=chance.randrange(3))[:, : chance.choice([1, 63, 64, 65, 128, 129, 140])]
        settings = {"max_new_tokens": chance.choice([1, 2, 9, 60]), "eos_token_id": chance.randrange(1, 96)}
        settings |= chance.choice(
            [{}, {}, {"suppress_tokens": [5]}, {"max_time": 1e6}, {"min_new_tokens": 1}]
        )
        own = chance.choice(
            [{}, {"prompt_lookup_num_tokens": 4}, {"streamer": Recorder()}, {"streamer": Leaves()}]
        )
        with contextlib.suppress(InterruptedError):
            return tokens, settings, lm.generate(tokens, **settings, **own)

    with ThreadPoolExecutor(7) as pool:
        finished = list(filter(None, pool.map(call, range(200))))
    assert 150 < len(finished) < 200
    for tokens, settings, found in finished:
        assert torch.equal(found, expected_of(model, tokens, **settings))
