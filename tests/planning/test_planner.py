import cProfile
import gc
import itertools
from functools import cache
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch import nn

from stitch.errors import ProgramError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.ir import access, ops
from stitch.ir.builder import Builder
from stitch.ir.symbolic.expr import evaluate
from stitch.ir.types import DType
from stitch.ir.validate import validate
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.gemm.tiles import TileProblem
from stitch.kernels.registry import alternatives, candidates, safest
from stitch.planning import planner
from stitch.planning.planner import make_plan, replans, with_strategies
from stitch.schedule.access_patterns import overlapping_windows
from stitch.schedule.memory import output_reuse
from stitch.schedule.memory.arena import arena_offsets
from stitch.schedule.memory.streams import arena_users
from stitch.schedule.plan import PassOptions, Plan
from stitch.schedule.roofline import peak_bytes
from stitch.target.spec import Target
from tests.kernels.checks import Function, check
from tests.support import DEVICES, capture_module

PROGRAMS = Path(__file__).parents[2] / "programs"
SMALL = {"width": 512, "heads": 4, "kv_heads": 2, "mlp_width": 512}


@cache
def graph_of(name):
    return capture(load_program(PROGRAMS / f"{name}.py", ProgramOptions(device="cpu", overrides=SMALL))).graph


def plan_of(model, *args):
    return make_plan(capture_module(model, args).graph, Target())


def test_a_decode_block_is_five_steps():
    names = [step.name for step in make_plan(graph_of("llama_decode"), Target()).steps]
    assert names == ["q_k_v_proj", "attention", "o_proj", "gate_up_proj", "down_proj"]


@pytest.mark.parametrize("name", ["llama_block", "llama_decode"])
def test_a_llama_block_with_its_norms_apart_is_seven_steps(name):
    plan = make_plan(graph_of(name), Target(), PassOptions(disabled=["rmsnorm_gemm", "defer_norms"]))
    validate(plan.graph)
    assert [step.name for step in plan.steps] == [
        "attention_norm", "q_k_v_proj", "attention", "o_proj", "mlp_norm", "gate_up_proj", "down_proj",
    ]  # fmt: skip
    assert len(plan.packing) == 2
    assert nx.is_directed_acyclic_graph(plan.dag())
    assert nx.has_path(plan.dag(), "attention_norm", "down_proj")
    assert Plan.model_validate_json(plan.model_dump_json()).model_dump() == plan.model_dump()


def test_the_cache_is_updated_in_place_by_the_projection():
    plan = make_plan(graph_of("llama_decode"), Target())
    assert len(plan.graph.mutations) == 2
    for cache_name, updated in plan.graph.mutations.items():
        assert updated in plan.by_name["q_k_v_proj"].writes
        assert plan.buffers[updated].storage == plan.buffers[cache_name].storage
    assert plan.by_name["q_k_v_proj"].bytes < plan.by_name["attention"].bytes


def test_a_buffer_whose_old_value_is_still_needed_is_copied_first():
    def update(x, index):
        total = x.sum()
        x.index_fill_(0, index, 1.0)
        return total

    plan = plan_of(Function(update), torch.randn(64), torch.tensor([3]))
    touching = [step for step in plan.steps if plan.graph.inputs[0].name in step.reads]
    (last,) = [step for step in plan.steps if set(step.writes) & set(plan.graph.mutations.values())]
    assert all(plan.steps.index(step) < plan.steps.index(last) for step in touching)


def test_live_arena_blocks_never_overlap_at_any_size():
    plan = make_plan(graph_of("llama_block"), Target())
    plan = with_strategies(plan, {step.source: safest(plan, step) for step in plan.steps})
    users = arena_users(plan, plan.steps)
    for length in (1, 77, 2048, 8192):
        spans = arena_offsets(plan, {"seq_len": length})
        for first, second in itertools.combinations(spans, 2):
            a, b = users[first], users[second]
            if a[0] <= b[-1] and b[0] <= a[-1]:
                assert spans[first][1] <= spans[second][0] or spans[second][1] <= spans[first][0]
        total = sum(evaluate(plan.storages[name].nbytes, {"seq_len": length}) for name in spans)
        assert max(end for _, end in spans.values()) < total / 2


def test_a_library_call_adds_its_workspace_to_the_peak():
    plan = make_plan(graph_of("llama_decode"), Target())
    assert peak_bytes(with_strategies(plan, {"o_proj": CublasLtGemm()})) - peak_bytes(plan) >= 31 * 2**20


def test_identical_layers_share_their_sources():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(6)))
    plan = plan_of(layers, torch.randn(4, 16))
    assert (len(plan.steps), len(plan.by_source)) == (12, 2)


def test_the_calls_that_planning_makes_grow_only_in_step_with_the_depth():
    def calls_to_plan(depth):
        layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth)))
        graph, profile = capture_module(layers, [torch.randn(4, 8)]).graph, cProfile.Profile()
        make_plan(graph, Target())  # Fills the caches.
        gc.collect()  # Or the finalisers of earlier garbage would be counted.
        profile.runcall(make_plan, graph, Target())
        # pstats would drop functions that share a place, as generated methods do.
        return sum(entry.callcount for entry in profile.getstats())

    few, more, most = map(calls_to_plan, (4, 20, 36))
    assert most - more == pytest.approx(more - few, rel=0.001)


def test_the_floor_of_a_matmul():
    x = torch.empty(4096, 1024, dtype=torch.bfloat16)
    (step,) = plan_of(nn.Linear(1024, 2048, bias=False, dtype=torch.bfloat16), x).steps
    assert step.flops == 2 * 4096 * 1024 * 2048
    assert step.bytes == 2 * (4096 * 1024 + 1024 * 2048 + 4096 * 2048)
    assert step.floor_us == pytest.approx(1e6 * step.flops / Target().half_flops)


def test_replans_give_other_plans():
    graph = graph_of("llama_block")
    plan = make_plan(graph, Target())
    others = [make_plan(graph, Target(), choices) for choices, _ in replans(plan)]
    assert {len(other.steps) > len(plan.steps) for other in others} == {True}
    plain = PassOptions(disabled=["merge_projections", "defer_norms"], fuse_epilogues=False)
    assert replans(make_plan(graph, Target(), plain)) == []


def test_other_gpus_get_no_hopper_kernel():
    plan = make_plan(graph_of("llama_block"), Target(arch="sm_80"))
    offered = {option.strategy.name for step in plan.steps for option in candidates(plan, step)}
    assert offered == {"loops", "cublaslt", "sm80_gemm", "sm80_flash_attention"}


def test_our_kernels_always_compete_with_the_library():
    plan = make_plan(graph_of("llama_decode"), Target())
    step = plan.by_name["gate_up_proj"]
    assert isinstance(step.strategy, SkinnyGemm)
    assert CublasLtGemm() in [option.strategy for option in alternatives(plan, step)]


def test_a_dynamic_row_count_gets_a_kernel_for_each_range():
    plan = make_plan(graph_of("llama_block"), Target())
    tuned = PersistentGemm(tile_m=128, tile_n=128, stages=4)
    few, *others = with_strategies(plan, {"o_proj": tuned}).by_name["o_proj"].variants
    assert (few.up_to, others[-1].up_to) == (128, 8192) and few.strategy != tuned
    assert next(x.strategy for x in others if x.up_to >= plan.graph.example_sizes["seq_len"]) == tuned


def test_tiles_hold_the_whole_window_of_their_epilogue():
    tiles = TileProblem(m=4, n=6144, k=4096, itemsize=2, window=128)
    assert {tile_n for _, tile_n in tiles.tile_shapes()} == {128, 256}


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(planner, "MAX_NODES", 10)
    with pytest.raises(ProgramError, match="the limit is 10"):
        make_plan(graph_of("llama_block"), Target())


def test_every_reader_of_an_old_value_runs_before_it_is_overwritten():
    builder = Builder()
    a, b = (builder.add(ops.Input(n), [], (n + 4, 5 - n), DType.FLOAT32) for n in range(2))
    graph = builder.finish([a], {a.name: builder.transpose(b), b.name: builder.transpose(a)})
    plan = make_plan(graph, Target())
    for target, value in plan.graph.mutations.items():
        (writer,) = [position for position, step in enumerate(plan.steps) if value in step.writes]
        assert max(position for position, step in enumerate(plan.steps) if target in step.reads) < writer


def test_attention_fits_the_shared_memory_of_the_gpu():
    def attention_step(width, arch):
        q, k, v = (torch.randn(1, 2, length, width).half() for length in (1, 512, 512))
        graph = capture_module(Function(nn.functional.scaled_dot_product_attention), (q, k, v)).graph
        return next(
            (s for s in make_plan(graph, Target(arch=arch)).steps if "attention" in s.strategy.name), None
        )

    assert attention_step(128, "sm_90").strategy.stages == 4
    assert attention_step(128, "sm_89").strategy.stages == 2
    assert attention_step(128, "sm_80").strategy.stages == 2
    assert not attention_step(256, "sm_89").strategy.decode


def test_a_very_long_sum_stays_off_our_tensor_core_kernels():
    def strategies(width):
        model = torch.nn.Linear(2**17, width, bias=False, device="meta").half().to_empty(device="cpu")
        graph = capture_module(model, [torch.empty(8, 2**17, dtype=torch.float16)]).graph
        return {step.strategy.name for step in make_plan(graph, Target()).steps}

    assert (strategies(1), strategies(8)) == ({"cluster_loops"}, {"cublaslt"})


def test_looking_for_windows_stays_inside_the_step(monkeypatch):
    class Model(nn.Module):
        def forward(self, x):
            return x.sin().cumsum(0).sum(1)

    plan = make_plan(capture_module(Model(), [torch.randn(4, 3, 16)]).graph, Target())
    visited, accesses = set(), access.operand_accesses
    monkeypatch.setattr(
        access, "operand_accesses", lambda g, x, *rest: visited.add(x.name) or accesses(g, x, *rest)
    )
    assert overlapping_windows(plan, plan.steps[-1]) is None
    assert visited and visited <= set(plan.steps[-1].nodes)


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_value_borrows_an_output_that_is_not_yet_written(device, monkeypatch):
    def function(x):
        early = x.cumsum(1)
        return (early * early.cumsum(0)).cumsum(1).cumsum(0)

    torch.manual_seed(0)
    model, calls = Function(function), [[torch.randn(rows, 24)] for rows in (30, 7, 7)]
    dynamic = [{0: torch.export.Dim("rows", min=1, max=64)}]
    roomy = make_plan(capture_module(model, calls[0], tuple(dynamic)).graph, Target())
    monkeypatch.setattr(output_reuse, "_LEAST_BYTES", 1024)
    plan = check(model, *calls, dynamic=dynamic, device=device)
    (output,) = plan.graph.outputs
    borrowers = [name for name, buffer in plan.buffers.items() if buffer.storage == output != name]
    assert borrowers and not set(borrowers) & set(plan.steps[-1].reads)
    assert output_reuse._peak_arena_bytes(plan) < output_reuse._peak_arena_bytes(roomy)
