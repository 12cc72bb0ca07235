"""Every stage on real vLLM, with a policy whose values are known."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny_models import make_tiny_qwen3
from tests.verl_puzzles.prm.samples import recipe, verl_puzzles, write_foreign
from verl_puzzles.prm.problems import read_problems
from verl_puzzles.prm.store import RolloutDirectory

pytestmark = pytest.mark.full

RIGHT, WRONG, UNREADABLE = "\\boxed{2}", "\\boxed{3}", "\\boxed{two}"
RESPONSES = [f"H\n{end}" for end in [RIGHT] * 4 + [WRONG]] + [f"T\n{end}" for end in [RIGHT, UNREADABLE] + [WRONG] * 3]
VALUES = {"": 0.5, "H\n": 0.8, "T\n": 0.2}
PROBLEMS = 12


def succeed(*arguments):
    done = verl_puzzles(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with maths problems, and a model that answers each with one of RESPONSES."""
    folder = tmp_path_factory.mktemp("prm")
    lines = [json.dumps({"problem": f"{number:02d}", "answer": "4/2"}) for number in range(PROBLEMS)]
    (folder / "coins.jsonl").write_text("\n".join(lines))
    make_tiny_qwen3(folder / "policy")
    model, tokenizer = (kind.from_pretrained(folder / "policy") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompts = [problem.prompt[0]["content"] for problem in read_problems(folder / "coins.jsonl")]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(240):
        prompt = prompts[step % PROBLEMS]
        batch = tokenizer(
            [prompt + text + tokenizer.eos_token for text in RESPONSES], padding=True, return_tensors="pt"
        )
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        labels[:, : len(prompt)] = -100
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 240)
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "policy")
    return folder


@pytest.fixture(scope="module")
def rollouts(work):
    """Made in two goes, with a kill between them. Returns the folder, and what it held at the kill."""
    folder = RolloutDirectory(work / "rollouts")
    command = ["prm", "rollouts", "--data", work / "coins.jsonl", "--model", work / "policy", "--out", folder.root]
    command += ["--raw", "--split", "lines", "--stride", "1", "--max-tokens", "16", "--continuations", "32"]
    command += ["--shard-problems", "2"]
    with subprocess.Popen([sys.executable, "-m", "verl_puzzles", *command], start_new_session=True) as first:
        while first.poll() is None and not folder.read():
            time.sleep(0.01)
        os.killpg(first.pid, signal.SIGKILL)
    before = folder.read()
    assert "finished problems are kept" in succeed(*command)
    assert "Rolling out" not in succeed(*command)
    return folder, before


def test_a_killed_job_resumes_and_finds_the_true_values(rollouts):
    folder, before = rollouts
    problems = folder.read(judged=False)
    assert 0 < len(before) < len(problems) == PROBLEMS
    assert all(problem in problems for problem in before)
    assert sum(shard.read_bytes().count(b"\n") for shard in folder.shards()) == PROBLEMS
    found = {}
    for attempt in (attempt for problem in problems for attempt in problem.attempts):
        assert attempt.correct == attempt.text.endswith(RIGHT) or attempt.text not in RESPONSES
        for prefix in attempt.prefixes:
            assert prefix.trials == 32
            found.setdefault(attempt.text[: prefix.characters], []).append(prefix.successes / 32)
    assert {text: fmean(found[text]) for text in VALUES} == pytest.approx(VALUES, abs=0.1)
    assert all(problem.cost.requests < 10 * 32 and problem.cost.cached_tokens for problem in problems)


def test_judge_build_train_evaluate_and_rank(work, rollouts):
    folder, _ = rollouts
    assert UNREADABLE in {text for problem in folder.read() for text in problem.undecided()}
    succeed("prm", "judge", folder.root, "--model", work / "policy")
    assert not any(problem.undecided() for problem in folder.read())
    succeed("prm", "build", folder.root, "--out", work / "data", "--validation-share", 0.25, "--summary-tokens", 4)

    run, data = work / "run", work / "data" / "memento"
    variables = {"DATA_DIR": data.parent, "MODE": "memento", "RUN_DIR": run, "MODEL_PATH": work / "policy"}
    done = recipe("trainer.test_freq=2", STEPS=3, LR=1e-2, MAX_LENGTH=2048, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(text in done.stdout for text in ("validation loss", "run (memento)", "others' pass rate", "constant"))

    tokenizer = AutoTokenizer.from_pretrained(work / "policy")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(work / "policy"), run / "adapter")
    expected = []
    for messages in pq.read_table(data / "validation.parquet")["messages"].to_pylist():
        inputs = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            expected.append(
                float(model(**inputs).logits[0, -1, tokenizer.convert_tokens_to_ids(["y", "n"])].softmax(0)[0])
            )
    predictions = pq.read_table(run / "eval" / "memento-validation" / "predictions.parquet")
    assert predictions["model"].to_pylist() == pytest.approx(expected, abs=1e-3)
    assert "Starting vLLM" not in succeed("prm", "eval", run)
    twin = shutil.copytree(run, work / "twin")
    table = succeed("prm", "eval", run, twin, "--data", work / "data" / "none" / "validation.parquet")
    assert (table.count("(none, trained on memento)"), table.count("  constant  ")) == (2, 1)

    truth = json.dumps({"id": "cd", "numbers": [1, 2, 4], "target": 7})
    prompt = [{"role": "user", "content": "Make 7"}]
    row = {"data_source": "countdown", "prompt": prompt, "reward_model": {"ground_truth": truth}}
    answers = [{"id": "cd", "completion": f"So\n<answer>{text}</answer>"} for text in ("1+2+4", "1+2-4", "1*2*4")]
    (work / "answers.jsonl").write_text("\n".join(map(json.dumps, answers)))
    puzzles = write_foreign(work / "puzzles.parquet", [row])
    succeed("score", "--data", puzzles, "--completions", work / "answers.jsonl", "--out", work / "scored")
    succeed("prm", "rank", run, work / "scored", "--score", "mean")
    scores = list(map(json.loads, (work / "scored" / "rank" / "scores.jsonl").read_text().splitlines()))
    picks = json.loads((work / "scored" / "rank" / "ranking.json").read_text())["by_n"]["3"]
    best = max(line["score"] for line in scores)
    assert picks["best_of_n"]["accuracy"] == pytest.approx(fmean(s["acc"] for s in scores if s["score"] == best))
    assert (picks["random"]["accuracy"], picks["pass_at_n"]["accuracy"]) == pytest.approx((1 / 3, 1))
