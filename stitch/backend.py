"""`torch.compile(model, backend="stitch")`. Each graph is built and verified at its first call."""

import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from stitch import api
from stitch.errors import CandidateError, InconclusiveError, ProgramError, StitchError
from stitch.frontend.dynamo import graph as dynamo
from stitch.frontend.dynamo.arguments import Arguments, GraphAsModule
from stitch.frontend.dynamo.results import split_results
from stitch.frontend.dynamo.sizes import STATIC
from stitch.ir.precision import current_precision
from stitch.report import wording
from stitch.report.model import Report
from stitch.runtime.extension import Extension
from stitch.runtime.live import Binding
from stitch.runtime.module import CompiledModule
from stitch.runtime.quantization import as_stored, is_torchao

MAX_BUILDS = 12


class FallbackWarning(UserWarning):
    """A part of a compiled model runs in PyTorch."""


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end. `options` are those of `stitch.compile`, such as `budget`.

    `mode` names settings of Inductor, and changes nothing.
    Weights are live unless `freezing` is set. Inductor's own setting counts where Inductor would obey it.
    """
    if dynamo.needs_gradients(graph):
        return _with_gradients(graph)
    if not dynamo.has_work(graph):
        return graph
    freezing = torch._inductor.config.freezing and not torch.is_grad_enabled()
    given = {name: value for name, value in (options or {}).items() if value is not None}
    # Nobody reads a back end's report, so peers are timed only on request.
    peers = any(given.get(name) for name in ("max_autotune", "frozen_peers"))
    options = {"allow_fallback": True, "peers": peers, "freezing": freezing, **given}
    graph, lifted = dynamo.lift_tensors(graph)
    graph, finish = split_results(graph) or (graph, None)
    compiled = _CompiledGraph(graph, Arguments.of(graph, examples, lifted), options)

    def call(*args: Any) -> Any:
        results = compiled(*args, *lifted)
        return finish(*args, *lifted, results) if finish else results

    return call


def _with_gradients(graph: fx.GraphModule) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        _warn_of_gradients()
        return graph(*args)

    return call


@cache
def _warn_of_gradients() -> None:
    """Warns once in a process. A script that trains has many such graphs."""
    warnings.warn(
        "Left in PyTorch: every call that needs gradients. stitch builds the calls made under "
        "torch.no_grad() or torch.inference_mode().",
        FallbackWarning,
        stacklevel=1,
    )


@dataclass
class _Build:
    """One library. Dynamo gives it every model of the same form, so each set of weights has an extension."""

    template: Extension
    arguments: Arguments
    constants: dict[str, Tensor]
    is_live: bool
    has_subclasses: bool
    bound: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def extension_for(self, args: Sequence[Any]) -> Extension:
        weights = [args[at] for at in self.arguments.weights]
        owner = weights[0] if weights else self.template
        binding: Binding | None = self.bound.get(owner)
        if self.has_subclasses:
            weights = list(_weights_of(self.arguments, args).values())
        if binding is None or not binding.is_for(weights):
            binding = self.bound[owner] = Binding(
                self.template, _weights_of(self.arguments, args), self.constants
            )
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
        self._has_failed = False
        self._doubted = STATIC
        # Later code may view a result in a way that only eager's layout allows.
        self._orders = [_order(x) if isinstance(x, Tensor) else None for x in dynamo.traced_results(graph)]
        kind = arguments.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def __call__(self, *args: Any) -> Any:
        build = self._builds.get(self._key(args)) or self._new_build(args)
        if build is None:
            return self._in_pytorch(args, self._obstacle)
        extension, inputs = build.extension_for(args), build.arguments.tensors(args)
        for dense in extension.manifest.signature.dense_inputs:
            if not dense.fits(inputs[dense.position]):
                return self._in_pytorch(args, f"It depends on the strides of an input.\n  {dense.place}")
        results = extension.manifest.signature.result(extension.run(inputs))
        return tuple(map(_laid_out, results, self._orders))

    def _key(self, args: Sequence[Any]) -> tuple[Any, ...]:
        # Dynamo has no guard on cuDNN's TF32 switch.
        return current_precision(), self._arguments.key(args)

    def _new_build(self, args: Sequence[Any]) -> _Build | None:
        with self._building:
            self._adapt_sizes(args)
            while not self._obstacle and (key := self._key(args)) not in self._builds:
                if len(self._builds) == MAX_BUILDS:
                    self._obstacle = f"It has {MAX_BUILDS} builds already, for other sizes or numbers."
                    break
                try:
                    self._builds[key] = self._build(args)
                except (ProgramError, CandidateError, InconclusiveError) as error:
                    self._fall_back(error)
            return self._builds.get(self._key(args))

    def _adapt_sizes(self, args: Sequence[Any]) -> None:
        if (sizes := self._doubted.observed(args)).ties:
            self._doubted = STATIC
        else:
            sizes = self._arguments.sizes.untied(args)
        self._arguments = self._arguments.with_sizes(sizes)

    def _fall_back(self, error: StitchError) -> None:
        """Dynamo's guards can rule out sizes inside a range, or all but one.

        So a build for each size is tried, and at the next size one for only what has changed.
        """
        if (sizes := self._arguments.sizes).ties:
            self._doubted, self._has_failed = STATIC if self._has_failed else sizes, True
            self._arguments = self._arguments.with_sizes(STATIC)
        else:
            self._obstacle = error.cause

    def _build(self, args: Sequence[Any]) -> _Build:
        arguments = self._arguments.for_call(args)
        fast = self._compile(arguments, args)
        mutated = {spec.key for spec in fast.manifest.weights if spec.mutated}
        if moved := [at for at in arguments.weights if arguments.names[at] in mutated]:
            # A weight that the graph updates becomes an input, or the build would update its own copy.
            fast.extension.close()
            self._arguments, arguments = self._arguments.with_inputs(moved), arguments.with_inputs(moved)
            fast = self._compile(arguments, args)
        report = Report.model_validate(fast.report)
        for fallback in report.fallbacks:
            warnings.warn(wording.left_in_pytorch(report, fallback), FallbackWarning, stacklevel=1)
        weights = _weights_of(arguments, args)
        constants = {key: x for key, x in fast.extension.store.values().items() if key not in weights}
        fast.extension.close()  # Calls borrow the model's own weights, so this copy can go.
        has_subclasses = any(is_torchao(args[at]) for at in arguments.weights)
        return _Build(fast.extension, arguments, constants, not self._options["freezing"], has_subclasses)

    def _compile(self, arguments: Arguments, args: Sequence[Any]) -> CompiledModule:
        # The module turns autocast on for itself, and the reference that judges it has to run without.
        without_autocast = torch.autocast(arguments.device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), without_autocast:
            module = GraphAsModule(self._graph, arguments, args, self._autocast)
            inputs = [x.detach().clone() for x in arguments.tensors(args)]
            return api.compile(module, (inputs,), None, arguments.dynamic_shapes(args), **self._options)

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


def _weights_of(arguments: Arguments, args: Sequence[Any]) -> dict[str, Any]:
    """A call's weights as its build has them: each of torchao's tensors as its parts."""
    return as_stored({arguments.names[at]: args[at] for at in arguments.weights})


def _order(traced: Tensor) -> tuple[int, ...]:
    """The dimensions from the outermost in memory. A hint adds no guard, as a comparison of sizes would."""
    strides = [x.node.hint or 0 if isinstance(x, torch.SymInt) else x for x in traced.stride()]
    return tuple(sorted(range(traced.dim()), key=lambda dim: -strides[dim]))


def _laid_out(result: Tensor, order: tuple[int, ...] | None) -> Tensor:
    if order is None or result.permute(order).is_contiguous():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)


def _clock() -> float:
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return time.perf_counter()
