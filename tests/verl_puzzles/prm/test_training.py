"""Real launches of verl's SFT trainer."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from tests.verl_puzzles.prm.samples import KNOWN_VALUES, run_command, run_recipe, write_known_values
from verl_puzzles.core.run_directory import RunDirectory
from verl_puzzles.training.export import load_full_model

pytestmark = pytest.mark.launch

LEARNING = ["data.train_batch_size=10", "optim.lr_scheduler_type=cosine", "trainer.save_freq=-1"]


def scale_embeddings(model, directory):
    """A frozen random output layer cannot put all its mass on two tokens unless its rows are long enough."""
    weights = shutil.copytree(model, directory / "model") / "model.safetensors"
    tensors = {name: 3 * tensor if "embed_tokens" in name else tensor for name, tensor in load_file(weights).items()}
    save_file(tensors, weights, {"format": "pt"})
    return weights.parent


def run_training(directory, run, model, *overrides, **variables):
    data = directory / "train.parquet"
    result = run_recipe(
        *overrides, TRAIN_FILE=write_known_values(data), RUN_DIR=directory / run, MODEL_PATH=model, **variables
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return RunDirectory(directory / run), result.stdout


def compute_yes_probabilities(model_directory, adapter):
    """Over the full vocabulary, by transformers and PEFT alone."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = PeftModel.from_pretrained(
        load_full_model(model_directory, AutoConfig.from_pretrained(model_directory)), adapter
    )
    probabilities = {}
    for text in KNOWN_VALUES:
        prompt = tokenizer(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n", return_tensors="pt")
        with torch.no_grad():
            probabilities[text] = float(
                model(input_ids=prompt.input_ids).logits[0, -1].softmax(-1)[tokenizer.vocab["y"]]
            )
    return probabilities


def test_known_values_and_weights_are_recovered_from_an_external_file(tmp_path, tiny_qwen3):
    model = scale_embeddings(tiny_qwen3, tmp_path)
    run, _ = run_training(tmp_path, "a run", model, *LEARNING, STEPS=200, LR=3e-3)
    expected = {text: value for text, (_, value) in KNOWN_VALUES.items()}
    assert compute_yes_probabilities(model, run.adapter) == pytest.approx(expected, abs=0.04)
    assert list(run.read_metrics()) == list(range(1, 201))


@pytest.mark.full
def test_qwen3_5_recovers_them_through_the_padded_path(tmp_path, tiny_qwen3_5):
    overrides = [*LEARNING, "optim.lr_warmup_steps=0"]
    model = scale_embeddings(tiny_qwen3_5, tmp_path)
    run, _ = run_training(tmp_path, "run", model, *overrides, name="qwen3_5_4b", STEPS=200, LR=3e-3, MAX_LENGTH=99)
    expected = {text: value for text, (_, value) in KNOWN_VALUES.items()}
    assert compute_yes_probabilities(model, run.adapter) == pytest.approx(expected, abs=0.04)
    assert not any("visual" in name for name in load_file(run.adapter / "adapter_model.safetensors"))


@pytest.mark.full
def test_resuming_between_epochs_on_two_ranks_matches_an_uninterrupted_run(tmp_path, tiny_qwen3):
    small_batches = ["data.train_batch_size=10", "data.max_token_len_per_gpu=40", "trainer.save_freq=2"]
    uninterrupted, _ = run_training(tmp_path, "uninterrupted", tiny_qwen3, *small_batches, STEPS=4)
    run_training(tmp_path, "resumed", tiny_qwen3, *small_batches, STEPS=2, NGPUS=2)
    resumed, output = run_training(tmp_path, "resumed", tiny_qwen3, *small_batches, STEPS=4, NGPUS=2)
    assert "Resuming from step 2" in output
    for name in ("train/loss", "train/grad_norm"):
        actual, expected = ([data[name] for data in run.read_metrics().values()] for run in (resumed, uninterrupted))
        assert actual == pytest.approx(expected, rel=1e-3)

    rejected = run_recipe(
        *small_batches, TRAIN_FILE=tmp_path / "train.parquet", RUN_DIR=uninterrupted.root, MODEL_PATH=tiny_qwen3, LR=1
    )
    assert (rejected.returncode, "optim.lr" in rejected.stderr) == (2, True)
    exported = run_command("export", resumed.root, "--out", tmp_path / "merged", "--merge")
    assert exported.returncode == 0, exported.stderr
    assert json.loads((tmp_path / "merged" / "export.json").read_text())["step"] == 4
