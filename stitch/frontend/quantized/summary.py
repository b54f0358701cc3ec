"""What a recipe did to a model."""

from pydantic import BaseModel


class Quantization(BaseModel):
    """The linear layers that `recipe` narrowed, those that it had to leave, and what that cost.

    `error` is the RMS difference from the unquantised model's results on the example inputs, over the RMS of
    those results. It is None if there is no finite float result to compare.
    """

    recipe: str
    layers: int
    skipped: list[str] = []
    error: float | None = None

    def __str__(self) -> str:
        text = f"Quantised {self.layers} of {self.layers + len(self.skipped)} linear layers to {self.recipe}."
        if self.error is not None:
            text += f" On the example inputs, the results are {self.error:.2%} from the unquantised model's."
        return text
