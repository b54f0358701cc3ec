"""Mutation testing of the Verifier: plants one small fault at a time in generated steps, on the CPU.

    python benchmarks/mutants.py [--count 300] [--seed 0] [--quantize fp8 int8 int4]

Prints a line for each mutant. One that survives is run beside the original on inputs that the Verifier
did not draw, and is reported as giving the same bits or with its largest difference.
"""

import argparse
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

from stitch.artifact.headers import CUDA_ROOT
from stitch.artifact.manifest import describe
from stitch.frontend.capture import Capture, capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.planning.sources import source_files, step_file, write_files
from stitch.runtime.extension import Extension
from stitch.target.spec import Target
from stitch.toolchain.library import CompileError, compile_library
from stitch.verify.client.prespawn import SERVICE
from stitch.verify.integrity.sanitizers import Sanitizers
from stitch.verify.verifier import Candidate, Judge
from stitch.workers.process import Launch

CPU = torch.device("cpu")
SWAPS = {
    "operator": [
        (" + ", " - "), (" - ", " + "), (" * ", " + "), (" / ", " * "), (" % ", " / "), (" && ", " || "),
        ("op::rsqrt", "op::sqrt"), ("op::exp(", "op::exp2("), ("op::gelu(", "op::gelu_tanh("),
        ("op::silu", "op::gelu"), ("op::tanh", "op::sigmoid"), ("Sum<", "Max<"), ("Max<", "Min<"),
    ],
    "bound": [(" < ", " <= "), (" >= ", " > "), ("group.live", "true")],
    "index": [("row * ", "0 * "), ("chunk * ", "0 * "), ("group.rank;", "group.rank / 2;")],
}  # fmt: skip


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.rms = nn.LayerNorm(520), nn.RMSNorm(36, eps=1e-5)
        self.up, self.gate, self.down = nn.Linear(520, 36), nn.Linear(36, 36), nn.Linear(36, 36)

    def forward(self, x: Tensor) -> Tensor:
        h = nn.functional.gelu(self.up(self.norm(x)))
        return (h + self.down(nn.functional.silu(self.gate(self.rms(h))))).softmax(-1)


class Shuffles(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.rand(6, 1, 1))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        padded = nn.functional.pad(x * self.scale, (1, 2, 0, 1), value=0.25)
        pooled = nn.functional.avg_pool2d(padded, 3, 2).tanh()
        rotated = torch.cat([-x[..., 5:], x[..., :5]], -1).transpose(1, 2) * 0.5 + 1
        return pooled, rotated, x.flatten(1).var(1)


class Lookup(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(30, 1100)
        self.register_buffer("average", torch.zeros(1100))

    def forward(self, ids: Tensor) -> tuple[Tensor, ...]:
        rows = self.table(ids)
        self.average.mul_(0.9).add_(rows.mean(0), alpha=0.1)
        return rows.log_softmax(-1), rows.cumsum(-1)


def captures(recipes: Sequence[str]) -> Iterator[tuple[str, Capture]]:
    torch.manual_seed(0)
    rows = [{0: Dim("rows", min=1, max=21)}]
    for recipe in recipes:
        layers = (nn.RMSNorm(256, eps=1e-5), nn.Linear(256, 128), nn.SiLU(), nn.Linear(128, 48))
        model, example = nn.Sequential(*layers).bfloat16(), torch.randn(12, 256).bfloat16()
        options = ProgramOptions(quantize=recipe)
        yield recipe, capture(Program.from_module(model, [example], None, rows, options))
    if recipes:
        return
    for name, model, example in [
        ("transformer-fp32", Transformer(), torch.randn(12, 520)),
        ("transformer-bf16", Transformer().bfloat16(), torch.randn(12, 520).bfloat16()),
        ("shuffles-fp32", Shuffles(), torch.randn(4, 6, 9, 10)),
        ("lookup-fp32", Lookup(), torch.randint(0, 30, (7,))),
    ]:
        yield name, capture(Program.from_module(model, [example], None, rows))


@dataclass(frozen=True)
class Mutant:
    model: str
    file: str
    kind: str
    change: str
    text: str


def mutations_of(line: str) -> Iterator[tuple[str, str]]:
    """Each kind of fault, with the line that has it."""
    for kind, swaps in SWAPS.items():
        for old, new in swaps:
            for match in re.finditer(re.escape(old), line):
                yield kind, line[: match.start()] + new + line[match.end() :]
    for match in re.finditer(r"(?<![\w.<])(\d+(\.\d*)?(e-?\d+)?f|\d+)(?![\w.>])", line):
        before, after = line[: match.start()], line[match.end() :]
        if match[0].endswith("f"):
            value = float(match[0][:-1])
            yield "constant", f"{before}{value * (0.1 if value < 1e-3 else 1.05):e}f{after}"
        else:
            kind = "bound" if re.search(r"([<>]=?|\.[mnk] =|least\(.*,) $", before) else "index"
            for value in (int(match[0]) + 1, int(match[0]) - 1):
                yield kind, f"{before}{value}{after}"


def mutants_of(model: str, file: str, source: str) -> Iterator[Mutant]:
    lines = source.splitlines()
    for number, line in enumerate(lines):
        code = line.partition("//")[0]
        if not code.lstrip().startswith(("#", "using", "static constexpr", "binding.", "Index(binding")):
            for kind, changed in mutations_of(code):
                text = "\n".join([*lines[:number], changed, *lines[number + 1 :]])
                yield Mutant(model, file, kind, f"line {number + 1}: {changed.strip()}", text)
    group = re.search(r"RowGroup<\w+, (\d+)", source)
    headers = (
        ["scan.cuh"]
        if "scan.cuh" in source
        else ["common/reduce.cuh"]
        if group and int(group[1]) > 32
        else []
    )
    for header in headers:
        for number, line in enumerate((CUDA_ROOT / "stitch" / header).read_text().splitlines(), 1):
            if "__syncthreads();" in line:
                dropped = f"#define __syncthreads() (__LINE__ == {number} ? void() : __syncthreads())\n"
                yield Mutant(model, file, "barrier", f"{header}:{number} dropped", dropped + source)


class Subject:
    """One model, with its plan and its unchanged sources."""

    def __init__(self, captured: Capture) -> None:
        self.captured = captured
        self.plan = make_plan(captured.graph, Target())
        self.manifest = describe(captured.graph, captured.signature, self.plan.target.arch)
        self.steps = {step_file(name): step_source(self.plan, x) for name, x in self.plan.by_source.items()}

    def compile(self, changed: dict[str, str], sanitize: bool = False) -> Candidate:
        with tempfile.TemporaryDirectory() as folder:
            write_files(source_files(self.plan) | changed, Path(folder))
            library = compile_library(Path(folder), None, self.plan.target.arch, "host", sanitize)
        return Candidate(library.path, self.manifest, self.plan)

    def outcome(self, judge: Judge, mutant: Mutant) -> tuple[str, str]:
        candidate = self.compile({mutant.file: mutant.text})
        verification = judge.verify(candidate)
        if not verification.passed:
            traced = step_file(verification.first_wrong_step or "") == mutant.file
            return verification.problems[0].id, "traced" if traced else "not traced"
        sanitized = replace(candidate, library=self.compile({mutant.file: mutant.text}, True).library)
        with Sanitizers(CPU, Launch(SERVICE)) as sanitizers:
            check = sanitizers.check(judge.reference, sanitized, judge.seed)
        if check.status == "fail":
            return check.id, "traced" if step_file(check.step or "") == mutant.file else "not traced"
        assert check.status == "pass", check
        difference = self.difference(self.compile({}), candidate)
        if difference == 0:
            return "survived", "same bits"
        return "survived", f"within the bound (margin {verification.margin:.2f}, differs by {difference:.1e})"

    def difference(self, original: Candidate, mutant: Candidate) -> float:
        """The largest over every size, as a share of the largest result."""
        graph, (example,), worst = self.captured.graph, self.captured.inputs, 0.0
        extensions = [Extension(x.library, self.manifest, CPU) for x in (original, mutant)]
        for extension in extensions:
            extension.set_weights(self.captured.weights, borrow=False)
        for rows in range(1, graph.symbols[0].high + 1):
            shape = evaluate_shape(graph.inputs[0].shape, {"rows": rows})
            is_float = example.is_floating_point()
            x = torch.randn(shape).to(example.dtype) * rows / 4 if is_float else torch.randint(0, 30, shape)
            for a, b in zip(*([*e.run([x]), *e.state().values()] for e in extensions), strict=True):
                worst = max(worst, float((a - b).abs().nan_to_num(torch.inf).max() / a.abs().max()))
        return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="mutants that compile")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quantize", nargs="+", default=[], help="recipes, for a quantised MLP instead")
    options = parser.parse_args()
    subjects = {name: Subject(captured) for name, captured in captures(options.quantize)}
    mutants = [
        m
        for name, x in subjects.items()
        for file, text in x.steps.items()
        for m in mutants_of(name, file, text)
    ]
    random.Random(options.seed).shuffle(mutants)
    mutants.sort(key=lambda mutant: mutant.kind not in ("barrier", "constant"))
    judges = {name: Judge(x.captured, CPU, options.seed, timeout=30) for name, x in subjects.items()}
    tally: Counter[tuple[str, str]] = Counter()
    try:
        for name, subject in subjects.items():
            assert judges[name].verify(subject.compile({})).passed, f"{name} fails unchanged"
        print(f"{len(mutants)} possible mutants", flush=True)
        for mutant in mutants:
            try:
                guard, detail = subjects[mutant.model].outcome(judges[mutant.model], mutant)
            except CompileError:
                continue
            tally[mutant.kind, guard if guard != "survived" else detail.partition(" (")[0]] += 1
            print(mutant.kind, guard, detail, mutant.model, mutant.file, mutant.change, sep=" | ", flush=True)
            if tally.total() == options.count:
                break
    finally:
        for judge in judges.values():
            judge.close()
    for (kind, outcome), count in sorted(tally.items()):
        print(f"{kind:10} {outcome:18} {count}")


if __name__ == "__main__":
    main()
