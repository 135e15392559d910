"""transformers' own Trainer, with its steps and its evaluation on Troupe's ranks."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from accelerate.optimizer import AcceleratedOptimizer

from troupe.errors import RefusedError
from troupe.training import trainer as own

if not hasattr(transformers.Trainer, "_prepare_for_training"):
    raise ImportError(
        f"troupe.transformers needs transformers 5.17, not {transformers.__version__}"
    )

RANKS_FOLDER = "troupe"  # In a checkpoint. It has the optimiser's state.
TROUPE_KEYWORDS = (
    "ranks layout launcher pool device threads micro_batches zero recompute memory_limit precision "
    "pipeline_schedule chunks recompute_cheap hardware bf16_on_the_wire "
    "nondeterministic check trace trace_steps stall_timeout control_interface"
).split()
# Each of these training arguments, with what to use in its place.
REFUSED_ARGUMENTS = {
    "deepspeed": "`zero` and `layout`",
    "fsdp": "`zero=3`",
    "parallelism_config": "`layout`",
    "fp16": "`bf16`",
    "fp16_full_eval": "`bf16`",
    "bf16_full_eval": "`bf16`",
    "auto_find_batch_size": '`layout="auto"` and `memory_limit`',
    "torch_compile": "nothing, since Troupe compiles the step",
    "use_liger_kernel": "nothing, since Troupe has its own kernels",
    "debug": "`trace`",
}
PADDING = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}
Inputs = Mapping[str, Any]


class Trainer(transformers.Trainer):
    """Takes that class's arguments, and `troupe.Trainer`'s `ranks`, `layout` and the like.

    A step has `per_device_train_batch_size * gradient_accumulation_steps` rows in any layout.
    """

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **keywords: Any) -> None:
        self._keywords = {name: keywords.pop(name) for name in TROUPE_KEYWORDS if name in keywords}
        args = args or transformers.TrainingArguments("tmp_trainer")
        for name, instead in REFUSED_ARGUMENTS.items():
            if getattr(args, name, None):
                raise RefusedError(
                    f"Troupe cannot honour the training argument `{name}`; use {instead}"
                )
        if args.world_size > 1:
            raise RefusedError("start the script once, and its ranks with `ranks` or `launcher`")
        if args.device.type != "cpu":  # The GPUs are the ranks'.
            args = dataclasses.replace(args, use_cpu=True)
        super().__init__(model, args, *others, **keywords)
        if type(self).training_step is not Trainer.training_step:
            raise RefusedError(
                "Troupe cannot honour another `training_step`; override `compute_loss`"
            )
        self._ranks: own.Trainer | None = None
        self._closing = ExitStack()
        self._waiting: list[Inputs] = []  # The batches of the step that is being accumulated.
        self._gradient_norm: float | None = None
        self._can_join: bool | None = None

    def _start_ranks(self, optimizer: torch.optim.Optimizer, **more: Any) -> None:
        args, model = self.args, self.model
        # Batch norm would take its statistics over other rows.
        has_batch_norm = any(
            isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in model.modules()
        )
        accumulates = args.gradient_accumulation_steps > 1 and not has_batch_norm
        defaults = {
            "precision": "bf16" if args.bf16 else "tf32" if args.tf32 else None,
            "micro_batches": args.gradient_accumulation_steps if accumulates else None,
            # The norm is logged also when nothing is clipped.
            "clip_norm": args.max_grad_norm if args.max_grad_norm > 0 else torch.finfo().max,
            "seed": args.seed,
        }
        ranks = own.Trainer(
            model, optimizer, compute_loss=self._step_loss, **defaults | self._keywords, **more
        )
        self._ranks = self._closing.enter_context(ranks)
        self._closing.callback(setattr, self, "_ranks", None)

    def _inner_training_loop(self, *given: Any, **named: Any) -> Any:
        for callback in self.callback_handler.callbacks:
            if (
                type(callback).on_pre_optimizer_step
                is not transformers.TrainerCallback.on_pre_optimizer_step
            ):
                raise RefusedError(
                    f"Troupe cannot honour {type(callback).__name__}.on_pre_optimizer_step: the "
                    "gradients stay on the ranks"
                )
        self._waiting = []
        with self._closing:
            return super()._inner_training_loop(*given, **named)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        prepared = super()._prepare_for_training(
            max_steps, train_dataloader, resume_from_checkpoint
        )
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)  # Takes off autocast.
        folder = Path(resume_from_checkpoint, RANKS_FOLDER) if resume_from_checkpoint else None
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        self._start_ranks(optimizer, resume_from=folder if folder and folder.exists() else None)
        return prepared

    def _finalize_training(self, *given: Any, **named: Any) -> Any:
        self._closing.close()  # The model gets its weights, which the best ones may then replace.
        return super()._finalize_training(*given, **named)

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Keeps each batch until the last of its step, which returns the whole step's loss."""
        assert self._ranks
        model.train()
        self._waiting.append(dict(self._prepare_inputs(inputs)))
        if not self.accelerator.sync_gradients:
            return torch.zeros(())
        parts, self._waiting = self._waiting, []
        is_sum = self.compute_loss_func is not None or (
            self.model_accepts_loss_kwargs and num_items_in_batch is not None
        )
        divisor = 1 if is_sum else len(parts)
        if parts[1:] and num_items_in_batch is not None and self._is_sum_over_items(parts[0]):
            parts = [joined] if (joined := _joined(parts)) else parts
        metrics = self._ranks.step(
            _side_by_side(parts) | {"items": num_items_in_batch, "divisor": divisor}
        )
        loss = float(metrics["loss"])
        self._gradient_norm = float(metrics["grad_norm"])
        return torch.tensor(loss)

    def _step_loss(self, model: Any, batch: Inputs) -> torch.Tensor:
        total: Any = 0
        for part, rows in zip(batch["parts"], batch["rows"], strict=True):
            inputs = {
                name: each[:rows] if rows and torch.is_tensor(each) else each
                for name, each in part.items()
            }
            total = total + self.compute_loss(model, inputs, num_items_in_batch=batch["items"])
        return total / batch["divisor"]

    def _is_sum_over_items(self, inputs: Inputs) -> bool:
        """Then batches can be joined. Such a loss halves when told of twice as many items."""
        if self._can_join is None:
            row = {
                name: each[:1] if torch.is_tensor(each) else each for name, each in inputs.items()
            }
            losses = []
            for items in (1, 2):
                with torch.no_grad(), torch.random.fork_rng():
                    losses.append(
                        self.compute_loss(
                            self.model, dict(row), num_items_in_batch=torch.tensor(items)
                        )
                    )
            if losses[0] != 0:  # Or the row has no label.
                self._can_join = bool(torch.isclose(losses[0], 2 * losses[1], 1e-6, 0))
        return bool(self._can_join)

    def _clip_grad_norm(self, model: Any) -> None:
        """The ranks have done that."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float | None:
        return self._gradient_norm

    @contextmanager
    def _with_ranks(self) -> Iterator[None]:
        if self._ranks:
            yield
            return
        with self._closing:
            self._start_ranks(torch.optim.SGD(self.model.parameters(), 0))
            yield

    def evaluation_loop(self, *given: Any, **named: Any) -> Any:
        with self._with_ranks():
            return super().evaluation_loop(*given, **named)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        """Runs the base class's on the ranks."""
        inputs = dict(self._prepare_inputs(inputs))
        step = super().prediction_step
        has_labels = bool(self.label_names) and all(
            inputs.get(name) is not None for name in self.label_names
        )

        def predict(model: Any, batch: Inputs) -> Any:
            loss, logits, _ = step(model, batch, prediction_loss_only, ignore_keys)
            return {"loss": loss, "logits": logits}

        with self._with_ranks():
            assert self._ranks
            outputs = self._ranks.forward(inputs, function=predict)
        loss = outputs.pop("loss", None)
        if prediction_loss_only:
            return loss, None, None
        labels = tuple(inputs[name] for name in self.label_names) if has_labels else (None,)
        logits = outputs["logits"] if "logits" in outputs else tuple(outputs.values())
        return loss, logits, labels if labels[1:] else labels[0]

    def save_model(self, *given: Any, **named: Any) -> None:
        if self._ranks:
            self._ranks.load_into(self.model)
        super().save_model(*given, **named)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._ranks:
            shutil.rmtree(Path(output_dir, RANKS_FOLDER), ignore_errors=True)  # An earlier run's.
            self._ranks.checkpoint(Path(output_dir, RANKS_FOLDER))


def _joined(parts: Sequence[Inputs]) -> Inputs | None:
    """As one batch, with more padding where a mask hides that. None if it cannot be done."""
    joined = {}
    for name in parts[0]:
        tensors: list[Any] = [part.get(name) for part in parts]
        if not all(torch.is_tensor(each) for each in tensors):
            return None
        if len({each.shape[1:] for each in tensors}) > 1:
            if "attention_mask" not in parts[0] or name not in PADDING or tensors[0].dim() != 2:
                return None
            length = max(each.shape[1] for each in tensors)
            tensors = [
                F.pad(each, (0, length - each.shape[1]), value=PADDING[name]) for each in tensors
            ]
        joined[name] = torch.cat(tensors)
    return joined


def _side_by_side(parts: Sequence[Inputs]) -> dict[str, Any]:
    """All of a step's tensors have equally many rows, so a short batch repeats its own."""
    counts = [next(len(each) for each in part.values() if torch.is_tensor(each)) for part in parts]
    filled = [
        {
            name: each[torch.arange(max(counts)) % count] if torch.is_tensor(each) else each
            for name, each in part.items()
        }
        for part, count in zip(parts, counts, strict=True)
    ]
    return {"parts": filled, "rows": [count if count < max(counts) else None for count in counts]}
