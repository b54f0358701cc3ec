"""What `quantize` did to a model."""

from pydantic import BaseModel


class Quantization(BaseModel):
    """The linear layers and the attention that `recipe` narrowed, the layers that it left, and the cost.

    `error` is the RMS difference from the unquantised model's results on the example inputs, over the RMS of
    those results. It leaves a narrow KV cache aside, and is None where nothing could be compared.
    """

    recipe: str
    layers: int = 0
    skipped: list[str] = []
    attention_calls: int = 0
    error: float | None = None

    def __str__(self) -> str:
        parts = [f"{self.layers} of {self.layers + len(self.skipped)} linear layers"] * bool(self.layers)
        parts += [f"{self.attention_calls} of its calls of attention"] * bool(self.attention_calls)
        text = f"Quantised by {self.recipe}{': ' if parts else ''}{' and '.join(parts)}."
        if self.error is not None:
            text += f" On the example inputs, that moves the model's results by {self.error:.2%}."
        return text
