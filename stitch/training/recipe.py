"""A recipe: the model, the data and the settings of each stage of training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, model_validator

from stitch.errors import UsageError
from stitch.rubrics.tasks import Form
from stitch.settings import StrictModel, named_file, read_yaml, validated

FOLDER = Path(__file__).parent / "recipes"
# As a recipe's model, a tiny one with random weights.
FROM_SCRATCH = "from-scratch"


class DataSettings(StrictModel):
    """How `stitch train data` makes tasks.

    It adds `random` programs, each with a count of pointwise ops in the range `operations`. `held_out` is a
    share of the families, unless `held_out_families` names them. The other shares are of the tasks.

    For the form `file`, a program also gives a task for each of its `merges` groups that would save the most.
    `table` is a built-in's name or a path. A strategy's `answer` is the plain one, the planned one, `any`
    option, or the fastest of `samples` that are drawn at random.

    A strategy's task starts from the plain one. Each step of a table, however many sizes it has, gives about
    `starts` more that start from any option. Those list only about `listed_share` of the others, so that a
    model learns what to name where its favourite is missing.
    """

    form: Form = "function"
    random: int = Field(default=0, ge=0)
    operations: tuple[int, int] = (2, 4)
    elements: int = Field(default=512, gt=0)
    held_out: float = Field(default=0.2, ge=0, le=1)
    held_out_families: tuple[str, ...] = ()
    feedback_share: float = Field(default=0.25, ge=0, le=1)
    fallback_share: float = Field(default=0.0, ge=0, le=1)
    merges: int = Field(default=2, ge=0)
    table: str | None = None
    answer: Literal["plain", "planned", "any", "sampled"] = "planned"
    samples: int = Field(default=8, gt=0)
    starts: int = Field(default=0, ge=0)
    listed_share: float = Field(default=1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not 1 <= self.operations[0] <= self.operations[1] <= 12:
            raise ValueError("operations must be a least and a most, from 1 to 12")
        if self.fallback_share and self.form != "forward":
            raise ValueError("fallback_share needs the form forward")
        if self.form == "strategy" and not self.table:
            raise ValueError("the form strategy needs a table, such as h100")
        return self


class LoraSettings(StrictModel):
    rank: int = Field(default=16, gt=0)
    alpha: float = Field(default=32, gt=0)


class StageSettings(StrictModel):
    """What SFT and GRPO share.

    A stage ends after `steps`, or `epochs` without them, or at the first step's end after `seconds`. A
    learning rate that `decays` falls linearly, to zero at the end of the steps or epochs.
    """

    steps: int | None = Field(default=None, gt=0)
    epochs: float = Field(default=1, gt=0)
    seconds: float | None = Field(default=None, gt=0)
    learning_rate: float = Field(default=1e-4, gt=0)
    decays: bool = False
    micro_batch: int = Field(default=1, gt=0)
    save_every: int = Field(default=10, gt=0)


class SftSettings(StageSettings):
    batch: int = Field(default=4, gt=0)


class GrpoSettings(StageSettings):
    """GRPO's settings. A step has `prompts` groups of `rollouts` replies. `beta` weighs the KL penalty.

    With `vllm`, that samples the replies: on the trainer's GPUs, or at the URL `vllm_server`.
    """

    prompts: int = Field(default=2, gt=0)
    rollouts: int = Field(default=8, ge=2)
    temperature: float = Field(default=1.0, gt=0)
    beta: float = Field(default=0.0, ge=0)
    vllm: bool = False
    vllm_tensor_parallel: int = Field(default=1, gt=0)
    vllm_server: str | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.vllm_server and not self.vllm:
            raise ValueError("vllm_server needs vllm: true")
        return self


class EvalSettings(StrictModel):
    """How `stitch train eval` samples. A `temperature` of 0 is greedy."""

    tasks: int | None = Field(default=None, gt=0)
    samples: int = Field(default=1, gt=0)
    temperature: float = Field(default=1.0, ge=0)
    batch: int = Field(default=32, gt=0)


class Recipe(StrictModel):
    """The settings of all stages. `rubric` is a built-in's name, or a path from the recipe's folder.

    Without `lora`, every weight is trained.
    """

    model: str = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    precision: Literal["fp32", "bf16"] = "fp32"
    recompute_activations: bool = False
    max_reply_tokens: int = Field(default=96, gt=0)
    rubric: str = "default"
    workers: int | None = Field(default=None, gt=0)
    lora: LoraSettings | None = LoraSettings()
    data: DataSettings = DataSettings()
    sft: SftSettings = SftSettings()
    grpo: GrpoSettings = GrpoSettings()
    eval: EvalSettings = EvalSettings()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.model == FROM_SCRATCH and self.lora:
            raise ValueError(f"the model {FROM_SCRATCH} needs lora: null")
        return self


def read_recipe(name: str | Path, assignments: Sequence[str] = (), **flags: object) -> Recipe:
    """Reads a recipe from a file, or a built-in one by name.

    `assignments`, such as `grpo.steps=20`, replace its fields, and so do the `flags` that are not None.
    """
    path = named_file(name, FOLDER, "recipe")
    fields = read_yaml(path)
    if isinstance(rubric := fields.get("rubric"), str) and (path.parent / rubric).is_file():
        fields["rubric"] = str(path.parent / rubric)
    data = fields.get("data")
    if isinstance(data, dict) and (table := path.parent / str(data.get("table"))).is_file():
        data["table"] = str(table)
    for assignment in assignments:
        place, equals, text = assignment.partition("=")
        try:
            if not equals:
                raise yaml.YAMLError
            _put(fields, place.strip(), yaml.safe_load(text))
        except yaml.YAMLError:
            raise UsageError(
                f"--set {assignment} is not an assignment.", "Write it as grpo.steps=20."
            ) from None
    for place, value in flags.items():
        if value is not None:
            _put(fields, place, value)
    return validated(Recipe, fields, f"The recipe {name}")


def _put(fields: dict[str, Any], place: str, value: object) -> None:
    *sections, name = place.split(".")
    for section in sections:
        if not isinstance(fields.get(section), dict):
            fields[section] = {}
        fields = fields[section]
    fields[name] = value
