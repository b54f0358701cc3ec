"""What the recurrent kernels share: the description of a layer, and the body that gives them its elements."""

from stitch.codegen.cpp import boolean, compute_type
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.types import DType
from stitch.kernels.accessors import Accessors
from stitch.kernels.kernel import Kernel
from stitch.kernels.problem import KernelProblem
from stitch.schedule.operands import Operand


class RecurrentProblem(KernelProblem):
    """One direction of an RNN, GRU or LSTM layer, or a stack of them, whose input is already projected.

    The operands are the projected input, the initial state, the weights and the bias. A stack then has the
    input weights and biases of its later layers.
    """

    op_type = ops.Recurrent

    @property
    def op(self) -> ops.Recurrent:
        assert isinstance(self.node.op, ops.Recurrent)
        return self.node.op

    @property
    def batch(self) -> int:
        """The sequences at the example sizes."""
        return self.at_example(self.node.shape)[1]

    @property
    def hidden(self) -> int:
        return self.at_example(self.operands[2].shape)[1]

    @property
    def gates(self) -> int:
        """The rows of a layer's weights for each hidden unit."""
        return self.at_example(self.operands[2].shape)[0] // (self.op.layers * self.hidden)


class RecurrentKernel(Kernel[RecurrentProblem]):
    """A kernel that runs all the time steps of a recurrent layer in one launch."""

    problem_type = RecurrentProblem
    dtypes = frozenset({DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64})

    def reason(self, problem: RecurrentProblem) -> str:
        return f"{problem.op.kind} in one launch"

    def members(self, problem: RecurrentProblem, body: Body) -> list[str]:
        node, op, result = problem.node, problem.op, problem.result
        projected, initial, weight, bias, *between = problem.operands
        fixed = all(body.plan.is_weight(operand.layout.base) for operand in (weight, *between[:1]))

        def over(operand: Operand, *names: str) -> Accessors:
            return Accessors(body, dict(zip(names, operand.shape, strict=True)))

        members = [
            f"using Real = {compute_type(node.dtype)};",
            f"static constexpr Cell kCell = Cell::k{op.cell.title()};",
            f"static constexpr int kHidden = {problem.hidden}, kLayers = {op.layers};",
            f"static constexpr bool kReverse = {boolean(op.reverse)}, kWeightsAreFixed = {boolean(fixed)};",
            f"STITCH_INLINE int steps() const {{ return {body.size(node.shape[0])}; }}",
            f"STITCH_INLINE int batch() const {{ return {body.size(node.shape[1])}; }}",
            over(projected, "step", "sequence", "row").reader("projected", projected),
            over(initial, "sequence", "unit").reader("initial", initial),
            over(weight, "row", "unit").reader("weight", weight),
            over(bias, "row").reader("bias", bias),
            over(result, "step", "sequence", "unit").writer(result, "Real"),
        ]
        if between:
            members += [
                over(between[0], "row", "unit").reader("input_weight", between[0]),
                over(between[1], "row").reader("input_bias", between[1]),
                over(result, "step", "sequence", "unit").reader("written", result),
            ]
        return members
