"""Builds a candidate's `ModelNew`, and moves tensors in and out of it by name."""

import base64
import importlib.machinery
import importlib.util
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

_WANTS_GPU = re.compile(
    r"NVIDIA driver|No CUDA GPUs|CUDA_HOME|active drivers|libcuda|CUDA tensor|is_cuda|on (the )?(CUDA|GPU)"
    r"|not compiled with CUDA|CUDA (is )?(not |un)available|CUDA driver",
    re.I,
)


class NeedsGpu(Exception):
    """The candidate cannot be judged on this machine."""


@contextmanager
def noticing_need_of_gpu(device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if device.type == "cpu" and _WANTS_GPU.search(str(error)):
            raise NeedsGpu(str(error)[:200]) from error
        raise


def load_class(path: Path) -> Callable[..., object]:
    sys.path.append(str(path.parent))
    loader = importlib.machinery.SourceFileLoader("candidate", str(path))
    spec = importlib.util.spec_from_file_location("candidate", path, loader=loader)
    assert spec is not None
    module = sys.modules["candidate"] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    if not callable(found := getattr(module, "ModelNew", None)):
        raise AttributeError(f"{path.name} defines no ModelNew")
    return found


def construct(model_class: Callable[..., object], pickled_arguments: str) -> nn.Module:
    """Builds the model. Its pickled arguments come from the judge, and no pickle goes the other way."""
    arguments = pickle.loads(base64.b64decode(pickled_arguments))
    model = model_class(**arguments) if isinstance(arguments, Mapping) else model_class(*arguments)
    if not isinstance(model, nn.Module):
        raise TypeError("ModelNew must be an nn.Module")
    return model


def match_types(model: nn.Module, dtypes: Mapping[str, str]) -> None:
    """Gives each parameter and buffer the type of the reference's."""
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if key in dtypes and tensor.dtype != getattr(torch, dtypes[key]):
            tensor.data = tensor.data.to(getattr(torch, dtypes[key]))


def attribute(model: nn.Module, key: str) -> Tensor | None:
    found: object = model
    for name in key.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, Tensor) else None


def set_attribute(model: nn.Module, key: str, value: Tensor) -> None:
    """Sets a tensor outside the `state_dict`, unless the candidate keeps it in another form."""
    old = attribute(model, key)
    if old is None or old.shape != value.shape:
        return
    if (old.device, old.dtype) == (value.device, value.dtype) and old.is_contiguous():
        old.copy_(value)
    else:
        owner, _, name = key.rpartition(".")
        setattr(model.get_submodule(owner), name, value.clone())
