"""The base of the dispatch modes under which a model runs in eager PyTorch."""

from torch.utils._python_dispatch import TorchDispatchMode


class EagerMode(TorchDispatchMode):
    """Lets `torch.cond` and `flex_attention` run. Both go through Dynamo, and arrive here as one op each."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True
