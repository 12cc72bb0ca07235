import pytest
from transformers import Qwen3Config

from verl_puzzles.training.config import compose_rl_config
from verl_puzzles.training.hardware import ModelShape, estimate_gpu_memory, estimate_host_memory_gib

SHAPES = {"0.6B": (1024, 3072, 28, 16), "1.7B": (2048, 6144, 28, 16), "4B": (2560, 9728, 36, 32)}


def get_shape(model, tied=True):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = Qwen3Config(**dict(zip(names, SHAPES[model], strict=True)), num_key_value_heads=8, tie_word_embeddings=tied)
    return ModelShape.from_config(shape)


def get_settings(*overrides):
    return compose_rl_config(["puzzles.run_dir=unused", "model=qwen3_0_6b", *overrides]).settings


def test_host_memory_follows_the_model_and_the_rank_count():
    one_rank, eight_ranks = (get_settings("hardware=gpu80", f"trainer.n_gpus_per_node={count}") for count in (1, 8))
    tied, untied = get_shape("4B"), get_shape("4B", tied=False)
    assert tied.parameters == pytest.approx(4.02e9, rel=0.01)
    assert estimate_host_memory_gib(one_rank, get_shape("0.6B")) < estimate_host_memory_gib(one_rank, tied) < 40
    # Each of the eight ranks loads 15 GiB of a tied model, and only one loads an untied model.
    assert estimate_host_memory_gib(eight_ranks, tied) > 120
    assert estimate_host_memory_gib(eight_ranks, tied) - estimate_host_memory_gib(eight_ranks, untied) > 100


@pytest.mark.parametrize("hardware", ["gpu24", "gpu80"])
@pytest.mark.parametrize("model", SHAPES)
def test_every_model_fits_its_profiles_except_4b_on_24_gb(model, hardware):
    settings = get_settings(f"hardware={hardware}")
    estimate = estimate_gpu_memory(settings, get_shape(model))
    fits = max(estimate.update_gib, estimate.generation_gib) <= settings.puzzles.device_memory_gb
    assert fits == ((model, hardware) != ("4B", "gpu24"))
