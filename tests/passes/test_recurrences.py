import pytest
import torch
from torch import nn

from stitch.ir import ops
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of

STEPS, BATCH, WIDTH = 4, 2, 3


class Loop(nn.Module):
    """Runs `step(self, input, state)` over the first axis, and a head on each `h`."""

    def __init__(self, step, backwards=False):
        super().__init__()
        self.step, self.backwards = step, backwards
        self.joined, self.head = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rnn = nn.RNNCell(WIDTH, WIDTH, nonlinearity="relu")
        self.gru, self.lstm = nn.GRUCell(WIDTH, WIDTH), nn.LSTMCell(WIDTH, WIDTH)

    def forward(self, x, h, c):
        state, outputs = (h, c), []
        for time in range(STEPS)[:: -1 if self.backwards else 1]:
            state = self.step(self, x[time], *state)
            outputs.append(self.head(state[0]))
        return torch.stack(outputs, 1), state[1]


def two_layers(model, x, lower, upper):
    lower = model.rnn(x, lower)
    return lower, model.gru(lower, upper)


# Each with the cells and the number of matmuls that it must leave.
LOOPS = {
    "concatenated": (Loop(lambda m, x, h, c: (m.joined(torch.cat([x, h], 1)).tanh(), c)), ["tanh"], 2),
    "gru, backwards": (Loop(lambda m, x, h, c: (m.gru(x, h), h), backwards=True), ["gru"], 2),
    "lstm": (Loop(lambda m, x, h, c: m.lstm(x, (h, c))), ["lstm"], 2),
    "two layers": (Loop(two_layers), ["relu", "gru"], 3),
    "fed its own output": (Loop(lambda m, x, h, c: (m.gru(m.head(h), h), c)), [], 3 * STEPS + 1),
}


@pytest.mark.parametrize("name", LOOPS)
def test_an_unrolled_loop_becomes_a_recurrent_layer(name):
    model, cells, matmuls = LOOPS[name]
    torch.manual_seed(0)
    args = (torch.randn(STEPS, BATCH, WIDTH), torch.randn(BATCH, WIDTH), torch.randn(BATCH, WIDTH))
    graph = assert_matches_eager(captured(model, *args))
    assert [node.op.cell for node in nodes_of(graph, ops.Recurrent)] == cells
    assert len(nodes_of(graph, ops.Matmul)) == matmuls
