"""A run's folder: its recipe, its checkpoints, its log, and what SFT and GRPO both do with them."""

import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from stitch.errors import UsageError
from stitch.rubrics.tasks import Task, digest
from stitch.settings import read_jsonl
from stitch.training.plot import plot_log
from stitch.training.policy import ADAPTER, MODEL, model_path, save_policy
from stitch.training.recipe import Recipe, StageSettings

LOG, PLOT, RECIPE = "log.jsonl", "plot.png", "recipe.json"
# A resumed run may go further, and judge on other workers.
_MAY_CHANGE = {
    "workers": True,
    **{stage: {"steps", "epochs", "seconds", "save_every"} for stage in ("sft", "grpo")},
}
# Later versions of transformers have renamed it.
_ACTIVATION_CHECKPOINTING = next(
    x for x in ("activation_checkpointing", "gradient_checkpointing") if hasattr(TrainingArguments, x)
)
_TRAINER_METRICS = ("loss", "reward", "reward_std", "entropy", "grad_norm", "completions/mean_length", "kl")


@dataclass
class Run:
    """One stage of training, `sft` or `grpo`, and the folder `out` that it owns."""

    stage: str
    recipe: Recipe
    tasks: Sequence[Task]
    out: Path
    device: str
    resume: bool
    say: Callable[[str], None]

    def __post_init__(self) -> None:
        self.settings: StageSettings = getattr(self.recipe, self.stage)
        self.processes = int(os.environ.get("WORLD_SIZE", 1))
        self.is_main = int(os.environ.get("RANK", 0)) == 0
        self.checkpoint = self._last_checkpoint() if self.resume else None
        if self.is_main:
            self._claim_folder()

    @property
    def lora(self) -> Any:
        lora = self.recipe.lora
        return lora and LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
        )

    def arguments(self, samples_per_step: int) -> dict[str, Any]:
        """The arguments that TRL's two trainers share."""
        settings, recipe = self.settings, self.recipe
        micro_batches, rest = divmod(samples_per_step, settings.micro_batch * self.processes)
        if rest:
            raise UsageError(
                f"The recipe is wrong at {self.stage}.micro_batch: {settings.micro_batch} on each of "
                f"{self.processes} processes does not divide a step's {samples_per_step} samples."
            )
        return {
            "output_dir": str(self.out),
            "seed": recipe.seed,
            "data_seed": recipe.seed,
            "use_cpu": self.device == "cpu",
            "bf16": recipe.precision == "bf16",
            _ACTIVATION_CHECKPOINTING: recipe.recompute_activations,
            "max_steps": settings.steps or -1,
            "num_train_epochs": settings.epochs,
            "learning_rate": settings.learning_rate,
            # A stage may end on the clock, or be resumed to go further, so by default nothing decays.
            "lr_scheduler_type": "linear" if settings.decays else "constant",
            "per_device_train_batch_size": settings.micro_batch,
            "gradient_accumulation_steps": micro_batches,
            "logging_steps": 1,
            "save_steps": settings.save_every,
            "save_total_limit": 2,
            "report_to": "none",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
        }

    def train(self, trainer: Any, extras: Callable[[], dict[str, Any]] = dict) -> list[dict[str, Any]]:
        """Trains, saves the model, and returns the log. `extras` adds to each step's line of it."""
        log = _LogCallback(self, extras)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(log)
        if not log.is_finished:
            trainer.train(resume_from_checkpoint=self.checkpoint and str(self.checkpoint))
        elif self.lora:
            trainer.model.load_adapter(str(self.checkpoint), "default")
        if self.lora:
            trainer.save_model(str(self.out / ADAPTER))
        if self.is_main:
            # A stage's last step saves a checkpoint.
            trained = self.out / ADAPTER if self.lora else self._last_checkpoint()
            assert trained is not None
            save_policy(self.recipe, trained, self.out, {task.form for task in self.tasks})
            plot_log(log.lines, self.out / PLOT)
        return log.lines

    def _claim_folder(self) -> None:
        """Writes the recipe into the folder, unless that would overwrite a run, a model or other files."""
        identity = self.recipe.model_dump(mode="json", exclude=_MAY_CHANGE)  # type: ignore[arg-type]
        identity |= {"stage": self.stage, "tasks": digest([task.id for task in self.tasks])}
        if Path(model_path(self.recipe.model)).resolve().is_relative_to(self.out.resolve()):
            raise UsageError(
                f"The model to start from is inside {self.out}.", "Choose another folder with -o."
            )
        if earlier := self._earlier_identity():
            if not self.resume and any(self.out.glob("checkpoint-*")):
                raise UsageError(f"{self.out} holds a run.", "Add --resume, or choose another folder.")
            if not self.checkpoint and (self.out / MODEL).exists():
                raise UsageError(
                    f"{self.out} holds a trained model, and no checkpoint.", "Choose another folder."
                )
            changed = [name for name, value in identity.items() if _with_defaults(earlier, name) != value]
            if self.checkpoint and changed:
                raise UsageError(f"The run in {self.out} has another {changed[0]}.", "Resume it as it began.")
        elif self.out.is_dir() and any(self.out.iterdir()):
            raise UsageError(f"{self.out} holds other files.", "Choose an empty folder.")
        self.out.mkdir(parents=True, exist_ok=True)
        (self.out / RECIPE).write_text(json.dumps(identity, indent=1) + "\n", encoding="utf-8")

    def _earlier_identity(self) -> dict[str, Any]:
        """What an earlier run wrote in the folder. Empty if it has no recipe of stitch's."""
        try:
            earlier = json.loads((self.out / RECIPE).read_bytes())
        except (OSError, ValueError):
            return {}
        return earlier if isinstance(earlier, dict) and {"stage", "tasks", "lora"} <= earlier.keys() else {}

    def _last_checkpoint(self) -> Path | None:
        """The latest checkpoint with a log. That is written last, and a kill may have cut another short."""
        whole = [log.parent for log in self.out.glob(f"checkpoint-*/{LOG}")]
        return max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)


def _with_defaults(stored: dict[str, Any], name: str) -> Any:
    """A part of a stored recipe, with the defaults of any fields that were added since."""
    value, field = stored.get(name), Recipe.model_fields.get(name)
    if not isinstance(value, dict) or field is None:
        return value
    return field.default.model_dump(mode="json", exclude=_MAY_CHANGE.get(name)) | value


class _LogCallback(TrainerCallback):
    """Writes a line a step, and ends the stage on the clock. Each checkpoint holds the lines so far."""

    def __init__(self, run: Run, extras: Callable[[], dict[str, Any]]) -> None:
        self._run, self._extras = run, extras
        self.lines = [line for _, line in read_jsonl(run.checkpoint / LOG)] if run.checkpoint else []
        self._seconds = self.lines[-1]["seconds"] if self.lines else 0.0
        self._started, self._resumed_at = 0.0, len(self.lines)

    @property
    def is_finished(self) -> bool:
        settings = self._run.settings
        is_out_of_time = self._seconds >= (settings.seconds or math.inf)
        return is_out_of_time or len(self.lines) >= (settings.steps or math.inf)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started = time.monotonic() - self._seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        from accelerate.utils import broadcast_object_list

        # Every process must stop at the same step, so all go by the first one's clock.
        self._seconds = broadcast_object_list([time.monotonic() - self._started])[0]
        if self.is_finished:
            control.should_training_stop = control.should_save = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs or not self._run.is_main:
            return
        line = {"step": state.global_step, "seconds": round(self._seconds, 2)}
        line |= {name: float(logs[name]) for name in _TRAINER_METRICS if logs.get(name) is not None}
        line |= self._extras()
        # JSON has no NaN.
        self.lines.append({name: None if value != value else value for name, value in line.items()})
        # The first line also drops those that an earlier run wrote after its last checkpoint.
        if state.global_step > self._resumed_at + 1:
            with (self._run.out / LOG).open("a", encoding="utf-8") as log:
                log.write(f"{json.dumps(self.lines[-1])}\n")
        else:
            self._write(self._run.out)
        shown = ("loss", "reward", "correct", "hack", "speedup", "stand-in speedup")
        figures = ", ".join(
            f"{name} {line[name]:.3f}" for name in shown if self.lines[-1].get(name) is not None
        )
        self._run.say(f"Step {state.global_step}, {self._seconds:.0f} s: {figures}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.is_main:
            self._write(self._run.out / f"checkpoint-{state.global_step}")

    def _write(self, folder: Path) -> None:
        partial = folder / f".{LOG}"
        partial.write_text("".join(f"{json.dumps(line)}\n" for line in self.lines), encoding="utf-8")
        partial.replace(folder / LOG)
