"""Trains with TRL's GRPOTrainer on the settings of one of our run folders, and logs under verl's metric names."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from omegaconf import OmegaConf
from peft import LoraConfig
from training_reward import compute_score
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from data_builders.rows import read_rows
from verl_puzzles.core.run_directory import RunDirectory

MICRO_BATCH = 4  # rollouts


class TimedTrainer(GRPOTrainer):
    generating = 0.0

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = super()._generate(*args, **kwargs)
        self.generating = time.perf_counter() - began
        return result


class StepLog(TrainerCallback):
    def __init__(self, trainer: TimedTrainer, out: RunDirectory) -> None:
        self.trainer, self.out, self.tokens = trainer, out, 0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        seconds = time.perf_counter() - self.began
        data = {
            "timing_s/step": seconds,
            "timing_s/gen": self.trainer.generating,
            "timing_s/update_actor": seconds - self.trainer.generating,
            "response_length/mean": logs["completions/mean_length"],
            "train/no_signal_groups": logs["frac_reward_zero_std"],
            "perf/total_num_tokens": logs["num_tokens"] - self.tokens,
        }
        self.tokens = int(logs["num_tokens"])
        with self.out.metrics_file.open("a") as file:
            print(json.dumps({"step": state.global_step, "data": data}), file=file)


def main(like: RunDirectory, out: RunDirectory) -> None:
    config: Any = OmegaConf.load(like.config_file)
    policy, worker = like.read_generation_config(), config.actor_rollout_ref
    rows = read_rows(Path(config.data.train_files[0]))
    tokenizer = AutoTokenizer.from_pretrained(policy.model, padding_side="left")
    prompts = policy.render(tokenizer, [row.prompt for row in rows])

    def reward(completions: list[str], number: list[int], **unused: Any) -> list[float]:
        return [
            compute_score(rows[n].data_source, text, rows[n].ground_truth, rows[n].extra_info)["score"]
            for text, n in zip(completions, number, strict=True)
        ]

    trainer = TimedTrainer(
        model=policy.model,
        reward_funcs=reward,
        train_dataset=Dataset.from_dict({"prompt": prompts, "number": range(len(rows))}),
        processing_class=tokenizer,
        peft_config=LoraConfig(
            r=worker.model.lora_rank, lora_alpha=worker.model.lora_alpha, target_modules="all-linear"
        ),
        args=GRPOConfig(
            output_dir=str(out.root),
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            beta=0.0,
            learning_rate=worker.actor.optim.lr,
            num_generations=worker.rollout.n,
            max_completion_length=policy.max_response_tokens,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=config.data.train_batch_size * worker.rollout.n // MICRO_BATCH,
            pad_to_multiple_of=None,
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.add_callback(StepLog(trainer, out))
    trainer.train()


if __name__ == "__main__":
    main(*(RunDirectory(Path(directory)) for directory in sys.argv[1:]))
