"""`torch.compile(model, backend="stitch")`. Each graph is built and verified at its first call."""

import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from stitch import api
from stitch.errors import CandidateError, InconclusiveError, ProgramError, StitchError
from stitch.frontend import dynamo
from stitch.frontend.capture import capture, key_of
from stitch.frontend.dynamo import Arguments, GraphAsModule
from stitch.frontend.program.load import Program
from stitch.ir.precision import current_precision
from stitch.report import wording
from stitch.report.model import Report
from stitch.runtime.extension import Extension
from stitch.runtime.live import Binding
from stitch.runtime.module import WithoutGradient

MAX_BUILDS = 12


class FallbackWarning(UserWarning):
    """A part of a compiled model runs in PyTorch."""


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end. `options` are those of `stitch.compile`, such as `peers`.

    `mode` names settings of Inductor, and changes nothing.
    Weights are live unless `freezing` is set. Inductor's own setting counts where Inductor would obey it.
    """
    freezing = torch._inductor.config.freezing and not torch.is_grad_enabled()
    given = {name: value for name, value in (options or {}).items() if value is not None}
    options = {"allow_fallback": True, "freezing": freezing, **given}
    graph, lifted = dynamo.lift_tensors(graph)
    compiled = _CompiledGraph(graph, Arguments.of(graph, examples, lifted), options)
    return (lambda *args: compiled(*args, *lifted)) if lifted else compiled


@dataclass
class _Build:
    """One library. Dynamo gives it every model of the same form, so each set of weights has an extension."""

    template: Extension
    arguments: Arguments
    constants: dict[str, Tensor]
    is_live: bool
    bound: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def extension_for(self, args: Sequence[Any]) -> Extension:
        weights = [args[at] for at in self.arguments.weights]
        owner = weights[0] if weights else self.template
        binding: Binding | None = self.bound.get(owner)
        if binding is None or not binding.is_for(weights):
            named = {self.arguments.names[at]: args[at] for at in self.arguments.weights}
            binding = self.bound[owner] = Binding(self.template, named, self.constants)
        elif self.is_live:
            binding.refresh_copies()
        return binding.extension


class _CompiledGraph:
    """What Dynamo calls for one graph: it finds or makes the build for each call's arguments."""

    def __init__(self, graph: fx.GraphModule, arguments: Arguments, options: dict[str, Any]) -> None:
        self._graph, self._arguments, self._options = graph, arguments, options
        self._builds: dict[tuple[Any, ...], _Build] = {}
        self._building = threading.Lock()
        self._obstacle = dynamo.obstacle(graph)
        self._has_warned = False
        # Later code may view a result in a way that only eager's layout allows.
        self._orders = [_order(x) for x in dynamo.traced_outputs(graph)]

    def __call__(self, *args: Any) -> Any:
        build = self._builds.get(self._key(args)) or self._new_build(args)
        if build is None:
            return self._in_pytorch(args, self._obstacle)
        extension, inputs = build.extension_for(args), [args[at] for at in build.arguments.inputs]
        for dense in extension.manifest.signature.dense_inputs:
            if not dense.fits(inputs[dense.position]):
                return self._in_pytorch(args, f"It depends on the strides of an input.\n  {dense.place}")

        def run() -> list[Tensor]:
            return list(map(_laid_out, extension.run(inputs), self._orders))

        learners = [x for x in args if getattr(x, "requires_grad", False)] if torch.is_grad_enabled() else []
        outputs = WithoutGradient.apply(run, *learners) if learners else run()
        return extension.manifest.signature.result(outputs)

    def _key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        # Dynamo has no guard on cuDNN's TF32 switch.
        return current_precision(), self._arguments.key(args)

    def _new_build(self, args: Sequence[Any]) -> _Build | None:
        with self._building:
            while not self._obstacle and (key := self._key(args)) not in self._builds:
                if len(self._builds) == MAX_BUILDS:
                    self._obstacle = f"It has {MAX_BUILDS} builds already, for other sizes or numbers."
                    break
                try:
                    self._builds[key] = self._build(args)
                except (ProgramError, CandidateError, InconclusiveError) as error:
                    self._fall_back(error)
            return self._builds.get(self._key(args))

    def _fall_back(self, error: StitchError) -> None:
        if self._arguments.dims:
            # Dynamo's guards can rule out sizes inside a range, so a build for each size may still work.
            self._arguments, self._builds = self._arguments.static(), {}
        else:
            self._obstacle = error.cause

    def _build(self, args: Sequence[Any]) -> _Build:
        with torch.inference_mode(False), torch.no_grad():
            arguments = self._arguments.with_inputs(self._mutated_weights(args))
            module, inputs = GraphAsModule(self._graph, arguments, args), _inputs(arguments, args)
            fast = api.compile(module, inputs, None, arguments.dynamic_shapes(args), **self._options)
        report = Report.model_validate(fast.report)
        for fallback in report.fallbacks:
            warnings.warn(wording.left_in_pytorch(report, fallback), FallbackWarning, stacklevel=1)
        weights = {arguments.names[at] for at in arguments.weights}
        constants = {key: x for key, x in fast.extension.store.values().items() if key not in weights}
        fast.extension.close()  # Calls borrow the model's own weights, so this copy can go.
        return _Build(fast.extension, arguments, constants, is_live=not self._options["freezing"])

    def _mutated_weights(self, args: Sequence[Any]) -> list[int]:
        """The weights that the graph updates. They become inputs, or a build would update its own copy."""
        arguments = self._arguments
        program = Program.from_module(GraphAsModule(self._graph, arguments, args), _inputs(arguments, args))
        graph = capture(program, allow_foreign=True).graph
        mutated = {key_of(node) for node in graph.weights if node.name in graph.mutations}
        return [at for at in arguments.weights if arguments.names[at] in mutated]

    def _in_pytorch(self, args: Sequence[Any], why: str) -> Any:
        if self._has_warned:
            return self._graph(*args)
        self._has_warned = True
        began = _clock()
        result = self._graph(*args)
        us, calls = (_clock() - began) * 1e6, sum(x.op.startswith("call") for x in self._graph.graph.nodes)
        warnings.warn(
            f"Left in PyTorch: a graph of {wording.count(calls, 'op')}, whose first call took "
            f"{wording.time(us)}, from {dynamo.place_of(self._graph)}\n{why}",
            FallbackWarning,
            stacklevel=1,
        )
        return result


def _inputs(arguments: Arguments, args: Sequence[Any]) -> tuple[list[Tensor]]:
    return ([args[at].detach().clone() for at in arguments.inputs],)


def _order(traced: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory. A hint adds no guard, as a comparison of sizes would."""
    strides = [x.node.hint or 0 if isinstance(x, torch.SymInt) else x for x in traced.stride()]
    return tuple(sorted(range(traced.dim()), key=lambda dim: -strides[dim]))


def _laid_out(result: Tensor, order: tuple[int, ...]) -> Tensor:
    if result.permute(order).is_contiguous():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)


def _clock() -> float:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return time.perf_counter()
