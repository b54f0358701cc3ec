"""A plan and steps written by hand, so that the runtime is tested apart from the Planner and the Coder.

The model is `Tally` below. It has a dynamic size, a packed and a plain weight, tied names, state, a mutated
input, a draw, an index from a tensor, two arena blocks and a workspace.
"""

from pathlib import Path

import torch

from stitch.artifact import folder
from stitch.artifact.manifest import ProgramFile, describe
from stitch.artifact.publish import staging
from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.signature import Signature
from stitch.ir.symbolic.expr import var
from stitch.ir.types import DType, Symbol, TensorType
from stitch.kernels.loops.loops import Loops
from stitch.planning.sources import host_sources
from stitch.runtime.weight_files import write_weights
from stitch.schedule.plan import Buffer, PassOptions, Plan, Step, Storage
from stitch.target.spec import Target
from stitch.toolchain.library import compile_library

WIDTH = 8
TABLE = 5


class Tally(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.scale = torch.nn.Parameter(torch.randn(WIDTH, generator=generator))
        self.table = torch.nn.Parameter(torch.randn(TABLE, generator=generator))
        self.same_table = self.table
        self.register_buffer("calls", torch.full((1,), float(seed)))

    @torch.no_grad()
    def forward(self, x, index, total):
        y = x * (2 * self.scale) + self.table[index]
        total += y
        self.calls += 1
        return {"y": y, "calls": self.calls.clone(), "noise": torch.rand(4, device=x.device)}


def example(rows, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, total = torch.randn(2, rows, WIDTH, generator=generator)
    return x.to(device, copy=True), torch.tensor([seed % TABLE], device=device), total.to(device, copy=True)


def step(name, reads, writes, workspace=None):
    costs = {"reason": "by hand", "flops": 0, "bytes": 0, "floor_us": 0}
    return Step(
        name=name,
        source=name,
        nodes=writes,
        reads=reads,
        writes=writes,
        strategy=Loops(),
        workspace=workspace,
        **costs,
    )


def make_plan(graph, packing, steps, storages, homes=None, arch="sm_90", offsets=None):
    """Each value lives in the storage of its own name, unless `homes` names another."""
    values = {value for each in (*packing, *steps) for value in (*each.reads, *each.writes)}
    buffers = {
        value: Buffer(
            storage=(homes or {}).get(value, value), strides=(), offset=(offsets or {}).get(value, 0)
        )
        for value in values
    }
    return Plan(
        target=Target(arch=arch), choices=PassOptions(), floor_us=0, packing=packing, steps=steps,
        buffers=buffers, storages=storages, graph=graph,
    )  # fmt: skip


def tally_plan(arch="sm_90"):
    rows = (var("rows"), WIDTH)

    def node(name, shape, op=None, dtype=DType.FLOAT32):
        return Node(name, op or ops.Full(0.0), (), TensorType(shape, dtype))

    nodes = (
        node("x", rows, ops.Input(0)),
        node("index", (1,), ops.Input(1), DType.INT64),
        node("total", rows, ops.Input(2)),
        node("scale", (WIDTH,), ops.Weight("scale")),
        node("table", (TABLE,), ops.Weight("table", tied_keys=("same_table",))),
        node("calls", (1,), ops.Weight("calls", "buffer")),
        node("draw", (4,), ops.Random(0, "uniform")),
        node("doubled", (WIDTH,)),
        *(node(name, rows) for name in ("scaled", "y", "new_total")),
        node("picked", (1,)),
        node("new_calls", (1,)),
        node("count", (1,)),
        node("noise", (4,)),
    )
    mutations = {"total": "new_total", "calls": "new_calls"}
    graph = Graph(nodes, ("y", "count", "noise"), mutations, (Symbol("rows", 0, 5000, 3),))

    def storage(name, kind, **fields):
        return name, Storage(kind=kind, nbytes=graph[name].type.nbytes, **fields)

    storages = dict(
        [
            *(storage(name, "input", position=i) for i, name in enumerate(("x", "index", "total"))),
            *(storage(name, "output", position=i) for i, name in enumerate(graph.outputs)),
            storage("draw", "draw"),
            storage("scale", "weight", key="scale"),
            storage("table", "weight", key="table"),
            storage("calls", "state", key="calls"),
            storage("doubled", "packed", key='scale "doubled" é'),
            ("picked", Storage(kind="arena", nbytes=16, first=1, last=2, rank=2)),
            storage("scaled", "arena", first=0, last=2, rank=0),
            ("scratch", Storage(kind="arena", nbytes=4, first=1, last=1, rank=1)),
        ]
    )
    steps = (
        step("multiply", ("x", "doubled"), ("scaled",)),
        step("pick", ("table", "index"), ("picked",), workspace="scratch"),
        step("finish", ("scaled", "picked", "draw"), ("y", "new_total", "new_calls", "count", "noise")),
    )
    packing = (step("pack", ("scale",), ("doubled",)),)
    homes = {"new_total": "total", "new_calls": "calls"}
    return make_plan(graph, packing, steps, storages, homes, arch, offsets={"picked": 3})


def tally_manifest(arch="sm_90"):
    model, args = Tally(), example(3)
    signature = Signature.of(args, {}, model(*args), ("x", "index", "total"))
    return describe(tally_plan(arch).graph, signature, arch, ProgramFile(path="../tally.py", sha256="0"))


def write_sources(src, plan, steps):
    (src / "steps").mkdir(parents=True)
    for name, text in (host_sources(plan) | steps).items():
        (src / name).write_text(text)
    return src


def tally_steps():
    return {f"steps/{path.name}": path.read_text() for path in (Path(__file__).parent / "steps").iterdir()}


def publish_tally(target, device="cpu"):
    """On the CPU the folder has no library, which loading there does not use."""
    arch = "sm_90" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
    with staging(target, tally_manifest(arch)) as staged:
        src = write_sources(staged / folder.SOURCES, tally_plan(arch), tally_steps())
        (staged / folder.HEADER).write_text((src / folder.HEADER).read_text())
        if device != "cpu":
            compile_library(src, staged / folder.LIBRARY, arch, "gpu")
        write_weights(
            staged / folder.WEIGHTS, {k: v for k, v in Tally().state_dict().items() if k != "same_table"}
        )
    return target
