import json
import shutil
from importlib.util import find_spec

import pytest

from data_builders.dataset_card import RAW_TEXT_TEMPLATE
from data_builders.errors import UserError
from tests.verl_puzzles.evaluation.runs import update_generation_config
from verl_puzzles.core.generation_config import GenerationConfig
from verl_puzzles.core.models import compute_model_fingerprint
from verl_puzzles.evaluation.commands import infer_generation_config
from verl_puzzles.evaluation.directory import Action, EvaluationDirectory
from verl_puzzles.evaluation.problems import ProblemSet
from verl_puzzles.evaluation.records import Answer

requires_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--samples", 4], "Add a --temperature"),
        (["--top-p", 0.9], "Add a --temperature"),
        (["--greedy", "--temperature", 1], "contradict"),
        (["--temperature", "nan"], "between 0.01 and 2"),
        (["--stop", ""], "--stop is empty"),
        (["--reward-option", "profile"], "KEY=VALUE"),
        (["--reward-option", "profile=shapd"], "Unknown reward profile 'shapd'"),
        (["--adapter", "."], "not a LoRA adapter"),
        (["some-run"], "either RUN_DIR, or --model"),
    ],
)
def test_invalid_options_are_rejected_before_a_model_is_loaded(tmp_path, cli, make_data, options, message):
    command = ["eval", "--model", tmp_path / "no-model", "--data", make_data(), "--out", tmp_path / "out"]
    assert message in cli(*command, *options, status=2)


@requires_vllm
def test_a_base_model_that_changed_since_training_is_rejected(cli, make_data, make_run, tiny_qwen3):
    run = make_run(make_data("train"), make_data("dev"), GenerationConfig(str(tiny_qwen3), 4))
    run.record_file.write_text(json.dumps(run.read_record() | {"model_identity": "other weights"}))
    assert "has changed since the run trained on it" in cli("eval", run.root, status=2)


@requires_vllm
def test_a_hub_model_at_another_commit_than_in_training_is_rejected(cli, run, hub_snapshot, tiny_qwen3):
    shutil.copytree(tiny_qwen3, hub_snapshot, dirs_exist_ok=True)
    run.record_file.write_text(json.dumps(run.read_record() | {"model_identity": "a" * 40}))
    assert f"({'a' * 12}, now {'b' * 12})" in cli("eval", run.root, status=2)


@requires_vllm
def test_a_kv_cache_unsupported_on_cpu_is_rejected(tmp_path, cli, make_data, tiny_qwen3):
    command = ["eval", "--model", tiny_qwen3, "--data", make_data(prompt_style="plain"), "--out", tmp_path / "out"]
    assert "no turboquant_4bit_nc KV cache" in cli(*command, "--kv-cache-dtype", "4bit", status=2)


def test_resuming_keeps_complete_lines_and_only_under_the_same_settings(tmp_path):
    directory, header = EvaluationDirectory(tmp_path), {"settings": {"temperature": 1.0}}
    assert directory.resume(header, overwrite=False) == []
    directory.append_answer(Answer("a", "first"))
    with directory.unfinished_answers_file.open("a") as file:
        file.write('{"id":"b","compl')
    assert directory.resume(header, overwrite=False) == [Answer("a", "first")]
    directory.append_answer(Answer("b", "second"))
    assert [answer.id for answer in directory.resume(header, overwrite=False)] == ["a", "b"]

    other = {"settings": {"temperature": 0.5}}
    with pytest.raises(UserError, match=r"temperature \(1.0 against 0.5\)"):
        directory.resume(other, overwrite=False)
    assert directory.resume(other, overwrite=True) == []


def test_a_launch_without_answers_does_not_block_other_settings(tmp_path, make_data):
    directory = EvaluationDirectory(tmp_path)
    directory.resume({"settings": {"kv_cache_dtype": "typo"}}, overwrite=False)
    problems = ProblemSet.read(make_data())
    assert directory.choose_action({"kv_cache_dtype": "auto"}, problems, overwrite=False) is Action.GENERATE


def test_new_weights_in_the_same_directory_are_another_model(tmp_path):
    fingerprints = set()
    for byte in b"ab":
        (tmp_path / "model.safetensors").write_bytes(b"same header" * 10_000 + bytes([byte]) * 100_000)
        fingerprints.add(compute_model_fingerprint(str(tmp_path)))
    assert len(fingerprints) == 2


def test_unfinished_answers_survive_a_change_of_reward(tmp_path):
    directory = EvaluationDirectory(tmp_path)
    directory.resume({"settings": {"seed": 0, "reward_sha256": "broken"}}, overwrite=False)
    directory.append_answer(Answer("a", "first"))
    assert directory.resume({"settings": {"seed": 0, "reward_sha256": "fixed"}}, overwrite=False) == [
        Answer("a", "first")
    ]


def test_an_adapter_of_a_run_is_prompted_and_scored_as_it_trained(run):
    update_generation_config(
        run, chat_template="{{ x }}", stop=["</answer>"], reward_path="/rewards/mine.py", dtype="float16"
    )
    config = infer_generation_config("other/model", run.adapter, [], raw=None, notify=print)
    assert config == GenerationConfig("other/model", 16, "{{ x }}", stop=["</answer>"], reward_path="/rewards/mine.py")


def test_plain_text_prompts_get_no_chat_template(tmp_path, cli, make_data):
    cli("data", "generate", "--out", tmp_path / "plain", "--name", "test", "--count", 3, "--prompt-style", "plain")
    plain, chat = tmp_path / "plain" / "test.parquet", make_data()
    assert infer_generation_config("a/model", None, [plain], raw=None, notify=print).chat_template == RAW_TEXT_TEMPLATE
    assert infer_generation_config("a/model", None, [chat], raw=None, notify=print).chat_template is None
    with pytest.raises(UserError, match="--raw or --no-raw"):
        infer_generation_config("a/model", None, [plain, chat], raw=None, notify=print)
