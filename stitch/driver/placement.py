"""Where a model's weights are during a build: a large model's stay on the host, and visit the device."""

import copy
import gc
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from stitch.driver.options import NO_PEERS, BuildOptions
from stitch.frontend.blame import blaming
from stitch.frontend.capture import Capture
from stitch.frontend.program.state import Held, held_tensors
from stitch.ir.graph import Graph
from stitch.ir.symbolic.expr import evaluate
from stitch.runtime.deferred import DeferredTensor, WeightCache
from stitch.verify.inputs import weights as weight_sets

# Smaller tensors are not worth a transfer on each use.
LEAST_DEFERRED_BYTES = 256 << 10
# The share of a GPU's memory that the checks of a capture get beside the weights.
_WORKING_SHARE = 1 / 6
# Of the weights, with room to work: for the judge, its worker, the peers and the profilers, or for two.
MANY_COPIES, TWO_COPIES = 8, 2.5


def new_cache(model: nn.Module, device: torch.device) -> WeightCache:
    """A cache that keeps as many weights as there is room for, until the worker needs that room."""
    free, total = torch.cuda.mem_get_info(device)
    return WeightCache(device, min(_cached_bytes(model), int(free - _WORKING_SHARE * total)))


def stand_in(model: nn.Module, cache: WeightCache) -> nn.Module:
    """A copy of a model on the host that runs on the cache's device. A large one's weights are deferred."""
    held = held_tensors(model)
    defers = _nbytes(entry.tensor for entry in held) > weight_sets.MAX_KEPT_BYTES
    copies = {}
    for entry in held:
        values = entry.tensor.detach()
        placed = (
            cache.from_host(values) if defers and _may_defer(entry) else values.to(cache.device, copy=True)
        )
        is_parameter = isinstance(entry.tensor, nn.Parameter)
        copies[id(entry.tensor)] = nn.Parameter(placed, requires_grad=False) if is_parameter else placed
    with blaming("copying the model"):
        twin = copy.deepcopy(model, copies)
    for module in twin.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return twin


def moved(capture: Capture, cache: WeightCache) -> Capture:
    """The capture of a model on the host, as if it had been made on the cache's device."""
    program, device = capture.program, cache.device
    model, inputs = stand_in(program.model, cache), [x.to(device) for x in capture.inputs]
    args, kwargs = capture.signature.unflatten(inputs)
    options = program.options.model_copy(update={"device": device.type})
    program = replace(program, model=model, args=args, kwargs=kwargs, options=options)
    capture = replace(capture, program=program, inputs=inputs, weights=_weights_in(model, capture, device))
    # A quantised model is timed in its own form, and a deferred one has no peers.
    original = None if is_deferred(capture) else copy.deepcopy(program.original)
    original = None if original is None else original.to(device)
    return replace(capture, program=replace(program, original=original))


def offload(capture: Capture, device: torch.device) -> WeightCache:
    """Moves the weights of a model that the build owns to the host, in the model and in `capture`."""
    model = capture.program.model
    cache = WeightCache(device, _cached_bytes(model))
    for entry in filter(_may_defer, held_tensors(model)):
        entry.install(cache.from_host(entry.tensor.to("cpu", copy=True)))
    capture.weights.update(_weights_in(model, capture, device))
    gc.collect()  # The trace still refers to the originals.
    return cache


def affordable(
    options: BuildOptions, capture: Capture, device: torch.device
) -> tuple[BuildOptions, list[str]]:
    """`options` without the work that needs another copy of large weights, and notes that say so."""
    notes: list[str] = []
    deferred = is_deferred(capture)
    if device.type != "cuda" or not options.timing:
        return options, notes
    # A program file's peers load it for themselves.
    is_file = capture.program.path is not None
    if options.peers and deferred and not (is_file and has_room(capture.graph, device, TWO_COPIES)):
        options = options.model_copy(update=NO_PEERS)
        notes.append("The build was timed alone, since the peers need the whole model on the GPU.")
    if options.profile and (deferred or not has_room(capture.graph, device)):
        options = options.model_copy(update={"profile": False})
        notes.append("Nsys and NCU did not run, since each needs its own copy of the weights.")
    return options, notes


def is_deferred(capture: Capture) -> bool:
    return any(isinstance(weight, DeferredTensor) for weight in capture.weights.values())


def has_room(graph: Graph, device: torch.device, copies: float = MANY_COPIES) -> bool:
    """Whether the device is large enough for so many `copies` of the weights."""
    if device.type != "cuda":
        return True
    nbytes = sum(evaluate(node.type.nbytes, {}) for node in graph.weights)
    return bool(copies * nbytes <= torch.cuda.get_device_properties(device).total_memory)


def _weights_in(model: nn.Module, capture: Capture, device: torch.device) -> dict[str, Tensor]:
    own = {entry.key: entry.tensor.detach() for entry in held_tensors(model)}
    return {key: own[key] if key in own else x.to(device) for key, x in capture.weights.items()}


def _cached_bytes(model: nn.Module) -> int:
    return _nbytes(entry.tensor for entry in held_tensors(model) if _may_defer(entry))


def _may_defer(entry: Held) -> bool:
    # cuDNN takes a recurrent layer's weights by their addresses.
    is_recurrent = any(isinstance(slot.module, nn.RNNBase) for slot in entry.slots)
    return entry.tensor.nbytes >= LEAST_DEFERRED_BYTES and not is_recurrent


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
