"""A reply that is one step for several, and one that declares its own memory."""

import random

import pytest
import torch

import stitch
from stitch.rubrics.evaluation import jobs
from stitch.rubrics.evaluation.loading import load
from stitch.rubrics.evaluation.settings import EvaluationSettings
from stitch.rubrics.evaluation.sources import sources_with
from stitch.rubrics.tasks import Task
from stitch.training.authoring import TaskMaker

PROGRAM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(1).sum(0)


def get_inputs():
    return [torch.randn(8, 32)]
"""
FILE = """\
// stitch workspace: 128
#include <stitch/step.cuh>
namespace {
__global__ void kernel(const float* x, float* sums, float* out) {
  float sum = 0;
  for (int row = 0; row < 8; ++row) sum += x[row * 32 + threadIdx.x];
  sums[threadIdx.x] = sum;
  __syncthreads();
  double total = 0;
  for (unsigned column = 0; column <= threadIdx.x; ++column) total += sums[column];
  out[threadIdx.x] = total;
}
struct Mine : stitch::Step {
  float *x, *sums, *out;
  void prepare(const stitch::Binding& b) override {
    x = b.buffer<float>(0), out = b.buffer<float>(1), sums = static_cast<float*>(b.workspace);
  }
  void launch(cudaStream_t stream) const override { stitch::launch(kernel, {1, 32}, stream, x, sums, out); }
};
}
STITCH_STEP(any_name, Mine)
"""


@pytest.fixture(scope="module")
def tasks():
    blank = Task.model_construct(form="file", program=PROGRAM)
    return [Task.of(task.to_json()) for task in TaskMaker(blank, random.Random(0), merges=1).tasks()]


def test_a_program_gives_a_task_for_its_best_merge_and_a_file_gets_the_memory_that_it_declares(tasks):
    *steps, group = tasks
    assert group.groups == (tuple(task.step for task in steps),) and group.shows_code and group.floor_us
    assert "The steps that it replaces" in group.prompt[1]["content"]
    for task, count in ((group, 1), (steps[0], 2)):
        sources = sources_with(load(task, torch.device("cpu")), FILE)
        assert len(sources.plan.steps) == sum(name.endswith(".cu") for name in sources.files) == count
        assert sources.plan.storages[sources.judged[0].workspace].nbytes == 128


@pytest.mark.slow
def test_a_merged_file_is_judged_and_raced_against_the_steps_that_it_replaces(tasks):
    files = [FILE, FILE.replace("<= thread", "< thread"), FILE.replace(": 128", ": lots")]
    with stitch.Reward(device="cpu", workers=1) as reward:
        right, wrong, undeclared = reward([tasks[-1]] * 3, files)
    assert 0.3 >= right.reward > wrong.reward == undeclared.reward == 0, right.feedback
    assert "not a number of bytes" in undeclared.feedback
    settings = EvaluationSettings(device="cpu", seed=1, timeout=120, timed=True, sanitize=False)
    order = jobs.EvaluationOrder(task=tasks[-1], settings=settings, code=FILE)
    assert jobs.examine(order.model_dump(mode="json"))["speedup"]["median"] > 0
