"""What the kernels of stateful ops share: their description, and the body that gives them addresses."""

from collections.abc import Mapping
from typing import cast

from stitch.codegen.cpp import boolean, literal
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import gives_states
from stitch.ir.symbolic.expr import Size
from stitch.ir.types import DType
from stitch.kernels.accessors import Accessors
from stitch.kernels.problem import KernelProblem
from stitch.schedule.operands import Operand, whole_buffer

# The spans are the one operand of integers.
DTYPES = (DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32, DType.INT64)
MEMBER_NAMES = (
    "rows", "tokens", "spans", "states", "new_states", "outputs",
    "q", "k", "v", "strengths", "gates", "rates", "skips", "z", "x", "weight", "bias",
)  # fmt: skip


class StatefulProblem(KernelProblem):
    """A step of a stateful op, or of the twins that give its outputs and its states."""

    @property
    def carried(self) -> tuple[Operand, ...]:
        """The states and the spans, as far as it has them."""
        return self.operands[cast(ops.Stateful, self.node.op).leading :]

    @property
    def is_packed(self) -> bool:
        return len(self.carried) == 2

    @property
    def rows(self) -> Size:
        return (self.carried or self.operands)[0].shape[0]

    @property
    def tokens(self) -> Size:
        return self.operands[0].shape[1]

    @property
    def sequences(self) -> int:
        """How many there are at the example sizes, at most."""
        rows, tokens = self.at_example((self.rows, self.tokens))
        return min(rows, tokens) if self.is_packed else rows

    def written(self, states: bool) -> Operand | None:
        """Where the new states go, or else the outputs, if the step gives them."""
        names = (name for name in self.step.writes if gives_states(self.graph[name]) == states)
        return next((whole_buffer(self.plan, name) for name in names), None)

    def members(self, body: Body, indices: Mapping[str, str], outputs: str) -> list[str]:
        """What sequences.cuh asks for, and an accessor for each leading operand and the outputs.

        `indices` has the operands' names, each with those of its indices.
        """
        given, new = self.written(states=False), self.written(states=True)
        flags = {
            "IsPacked": self.is_packed,
            "HasStates": self.carried,
            "GivesOutputs": given,
            "GivesStates": new,
        }
        addressed = [*zip(indices.items(), self.operands, strict=False)]
        addressed += [(("outputs", outputs), given)] if given else []
        addressed += [(("spans", "number field"), spans) for spans in self.carried[1:]]
        states = zip(("states", "new_states"), (next(iter(self.carried), None), new), strict=True)
        return [
            flags_of(flags),
            f"STITCH_INLINE int rows() const {{ return {body.size(self.rows)}; }}",
            f"STITCH_INLINE int tokens() const {{ return {body.size(self.tokens)}; }}",
            *(
                f"STITCH_DEVICE auto* {name}() const {{ return {body.address(x.layout)}; }}"
                for name, x in states
                if x
            ),
            *(
                Accessors(body, dict(zip(names.split(), x.shape, strict=True))).pointer(name, x)
                for (name, names), x in addressed
            ),
        ]


def flags_of(flags: Mapping[str, object]) -> str:
    return f"static constexpr bool {', '.join(f'k{name} = {boolean(x)}' for name, x in flags.items())};"


class LinearAttentionProblem(StatefulProblem):
    """The recurrence of Mamba, Mamba-2 or a gated delta net."""

    op_type = ops.LinearAttention

    @property
    def op(self) -> ops.LinearAttention:
        return cast(ops.LinearAttention, self.node.op)

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers of groups, keys, heads and values."""
        return self.at_example((*self.operands[1].shape[2:], *self.operands[2].shape[2:]))

    @property
    def gates_by_key(self) -> bool:
        return self.operands[4].shape[3] != 1

    @property
    def rates_by_key(self) -> bool:
        return self.operands[5].shape[1] != 1

    def attention_members(self, body: Body) -> list[str]:
        op, (groups, keys, heads, values) = self.op, self.widths
        by_group, by_head = "batch token group key", "batch token head"
        indices = {
            "q": by_group, "k": by_group, "v": f"{by_head} value",
            "strengths": by_head, "gates": f"{by_head} key", "rates": "head key",
        }  # fmt: skip
        indices |= {"skips": "head", "z": indices["v"]} if op.gated else {}
        scale, epsilon = (literal(x, DType.FLOAT32) for x in (op.scale, op.epsilon or 0.0))
        return [
            f"static constexpr int kGroups = {groups}, kKeys = {keys}, kHeads = {heads}, kValues = {values};",
            f"static constexpr float kScale = {scale}, kEpsilon = {epsilon};",
            flags_of({"Delta": op.delta, "Normalizes": op.epsilon is not None, "KeysFirst": op.keys_first}),
            flags_of({"Gated": op.gated, "GatesByKey": self.gates_by_key, "RatesByKey": self.rates_by_key}),
            *self.members(body, indices, indices["v"]),
        ]
