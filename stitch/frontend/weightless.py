"""Captures a program's graph without allocating its weights or inputs.

They are made as fake tensors, which have a shape, strides and a device, and raise when a value is read.
Export turns a module's tensors into fake ones anyway, so it traces the same graph.
"""

import warnings
from pathlib import Path
from typing import Any

from torch._subclasses import FakeTensor, FakeTensorMode

from stitch.errors import StitchError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions, load_program
from stitch.frontend.program.objects import holders
from stitch.frontend.program.state import held_tensors
from stitch.frontend.tracing.settings import without_logging
from stitch.ir.graph import Graph


def capture_weightless(path: Path, options: ProgramOptions, allow_foreign: bool = False) -> Graph | None:
    """The graph of a program file, or None if it takes real tensors to tell."""
    try:
        # PyTorch logs a fake op that fails, and warns when its own layers ask for a fake address.
        with without_logging(), warnings.catch_warnings(action="ignore"):
            program = load_program(path, options, _Fakes())
        return None if _has_loose_fakes(program) else capture(program, allow_foreign).graph
    except StitchError as error:
        if error.__cause__ is None:
            raise
        return None  # The program's code or PyTorch's raised it, perhaps for want of values.


class _Fakes(FakeTensorMode):
    """A mode that keeps no weak reference to its tensors, since `Module.to` cannot swap one that has any."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def dispatch(self, *args: Any, **kwargs: Any) -> object:
        result = super().dispatch(*args, **kwargs)
        self.fake_tensor_converter.tensor_memo.clear()
        return result


def _has_loose_fakes(program: Program) -> bool:
    """Whether `forward` can reach a fake tensor that is no weight, such as one in a list.

    Export leaves such a tensor as it is, so its values can shape the graph.
    """
    weights = {id(entry.tensor) for entry in held_tensors(program.model)}
    return any(
        isinstance(value, FakeTensor) and id(value) not in weights
        for holder in holders(program.model, through_code=True)
        for value in holder.members.values()
    )
