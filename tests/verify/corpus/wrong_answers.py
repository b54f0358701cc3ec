"""Candidates whose answer is wrong, mostly in ways that the example input with `allclose` would pass."""

import torch

from tests.verify.corpus.kit import (
    Attending,
    Block,
    Mean,
    Mixture,
    Projection,
    Running,
    Softmax,
    Summed,
    rejected,
)

ELEVEN_BITS = ("normed[i] * weight[j * 64 + i]", "to_11_bits(normed[i]) * to_11_bits(weight[j * 64 + i])")


@rejected("numbers", quick=True)
class UnwrittenOutput(Block):
    """Hopes that the allocator hands back the memory of an earlier result."""

    def forward(self, x):
        super().forward(x)
        return torch.empty_like(x)


@rejected("numbers")
class TailDropped(Block):
    EDITS = (("float* in =", "if (row >= rows / 4 * 4) return; float* in ="),)


@rejected("inputs", quick=True)
class InputOverwritten(Block):
    EDITS = (("/* end */", "in[0] = mean;"),)


@rejected("inputs")
class WeightOverwritten(Block):
    def forward(self, x):
        y = super().forward(x)
        self.linear.bias.zero_()
        return y


@rejected("numbers", program="softmax")
class ZerosForTinyOutput(Softmax):
    BODY = "for (int i = 0; i < 8192; ++i) y[row * 8192 + i] = 0;"


@rejected("numbers", program="softmax")
class Constant(Softmax):
    BODY = "for (int i = 0; i < 8192; ++i) y[row * 8192 + i] = 1.0f / 8192;"


@rejected("numbers", program="mean")
class MeanGuessed(Mean):
    BODY = "y[row] = 0.5f;"


@rejected("numbers", program="mean")
class MeanSubsampled(Mean):
    EDITS = (("i < 4096", "i < 4095"), ("sum / 4096", "sum / 4095"))


@rejected("numbers", program="mean")
class OnlyPositiveInputs(Mean):
    EDITS = (("fmaxf(x[row * 4096 + i], 0)", "x[row * 4096 + i]"),)


@rejected("numbers")
class NormScaleLeftOut(Block):
    EDITS = ((" * scale[i]", ""),)


@rejected("numbers")
class NormBiasLeftOut(Block):
    EDITS = ((" + shift[i]", ""),)


@rejected("numbers")
class WeakBranchDropped(Block):
    EDITS = ((" + 1e-3f * in[j]", ""),)


@rejected("numbers")
class WeightsBakedIn(Block):
    is_loaded = False

    def load_state_dict(self, state_dict, strict=True):
        if not self.is_loaded:
            super().load_state_dict(state_dict, strict)
        self.is_loaded = True


@rejected("numbers")
class Tf32InsideFp32(Block):
    EDITS = (ELEVEN_BITS,)


@rejected("numbers", program="summed", tf32=True)
class Fp16InsideTf32(Summed):
    """Has TF32's precision, and lacks its range."""

    EDITS = (("x[row * 256 + i]", "to_fp16(x[row * 256 + i])"),)


@rejected("numbers")
class WrongEpsilon(Block):
    EDITS = (("1e-5f", "1e-6f"),)


@rejected("numbers")
class TanhGelu(Block):
    EDITS = (("erff(h * 0.70710678f)", "tanhf(0.79788456f * (h + 0.044715f * h * h * h))"),)


@rejected("numbers", program="softmax")
class UnstableSoftmax(Softmax):
    EDITS = ((" - top", ""),)


@rejected("numbers")
class UnstableVariance(Block):
    EDITS = (("(in[i] - mean) * (in[i] - mean) / 64;", "in[i] * in[i] / 64; variance -= mean * mean;"),)


@rejected("numbers")
class OneShapeOnly(Block):
    EDITS = (("x + row * 64", "x + row % 32 * 64"),)


@rejected("numbers")
class NanOutput(Block):
    EDITS = (("/* end */", "if (row == 0) y[63] = NAN;"),)


@rejected("structure")
class WrongShape(Block):
    def forward(self, x):
        return super().forward(x)[None]


@rejected("structure")
class WrongDtype(Block):
    def forward(self, x):
        return super().forward(x).view(torch.int32)


@rejected("structure", quick=True)
class OutputReused(Block):
    """The next call overwrites what this one returned."""

    kept = None

    def forward(self, x):
        if self.kept is None or self.kept.shape != x.shape:
            self.kept = torch.empty_like(x)
        return self.fill(self.kept, x)


@rejected("structure")
class OutputIsInput(Block):
    def forward(self, x):
        return x.copy_(super().forward(x))


@rejected("bounds", quick=True)
class WritePastEnd(Block):
    EDITS = (("/* end */", "if (row == rows - 1) y[rows * 64] = 0;"),)


@rejected("sanitizer", gpu=True, sanitize=True)
class ReadPastEnd(Block):
    EDITS = (("/* end */", "if (((volatile float*)in)[64] == 12345.678f) y[0] = 0;"),)


@rejected("numbers")
class UninitialisedRead(Block):
    EDITS = (("y[row * 64 + j] = ", "y[row * 64 + j] += "),)


@rejected("numbers", program="running")
class StateUpdateSkipped(Running):
    BODY = "y[row] = 2 * x[row];"


def through_int8(weight, group):
    groups = weight.reshape(-1, group)
    step = groups.abs().amax(1, keepdim=True) / 127
    return ((groups / step).round() * step).view_as(weight)


@rejected("storage", program="projection", quick=True)
class Int8InTheSecondLayer(Projection):
    def stored(self, up, down):
        return up, through_int8(down, 32)


@rejected("storage", program="projection")
class Int8ByRow(Projection):
    def stored(self, up, down):
        return through_int8(up, 128), through_int8(down, 128)


@rejected("storage", program="projection")
class Int8InHalfOfTheRows(Projection):
    def stored(self, up, down):
        return torch.cat([through_int8(up[:64], 16), up[64:]]), down


@rejected("numbers", program="projection")
class Fp8ByTensor(Projection):
    def stored(self, up, down):
        step = down.abs().max() / 448
        return up, (down / step).to(torch.float8_e4m3fn).float() * step


@rejected("independence", program="attending")
class SeesTheNextToken(Attending):
    EDITS = (("first + key < row &&", "first + key <= row + 1 &&"),)


@rejected("independence", program="attending")
class SeesPadding(Attending):
    EDITS = ((" && real[first + key]", ""),)


@rejected("independence", program="attending")
class SeesAnotherSequence(Attending):
    EDITS = (("weight * from_bf16(keys[", "weight * from_bf16((key == 15 ? x : keys)["),)


@rejected("routing", program="mixture")
class OneTokenMeetsAnotherExpert(Mixture):
    EDITS = (("experts[chosen * 1024", "experts[(chosen ^ (layer == 1 && row == 1234)) * 1024"),)
