"""`eval --base-url`: failures against a scripted HTTP server, and results against `vllm serve`."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from data_builders.rows import read_rows
from tests.verl_puzzles.evaluation.runs import read_summary
from verl_puzzles.core.environment import get_model_environment
from verl_puzzles.core.generation_config import GenerationConfig
from verl_puzzles.evaluation.directory import EvaluationDirectory

pytest.importorskip("openai")

KEY = "key-for-this-test"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"path": self.path, "authorization": self.headers["Authorization"]})
        status, content = self.server.respond(body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def evaluate(tmp_path, cli, server, make_data):
    data = make_data(count=4)

    def run(*options, url=server.url, status=0):
        return cli(
            "eval",
            "--base-url",
            url,
            "--model",
            "m",
            "--data",
            data,
            "--out",
            tmp_path / "out",
            *options,
            status=status,
        )

    return run


def create_reply(content, finish_reason="stop", **fields):
    choice = {"message": {"content": content, **fields}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"completion_tokens": 7}}


def read_completions(directory):
    return [record.completion for record in EvaluationDirectory(directory).read().records]


def test_requests_are_concurrent_and_retried(tmp_path, server, evaluate):
    barrier, statuses = threading.Barrier(4, timeout=30), [429, 500, 503, 429]

    def respond(body):
        barrier.wait()
        return (statuses.pop(), {}) if statuses else create_reply(body["messages"][-1]["content"])

    server.respond = respond
    evaluate("--system-prompt", "Be brief.", "--prompt-template", "Q: {prompt}")
    rows = read_rows(tmp_path / "test.parquet")
    assert read_completions(tmp_path / "out") == [f"Q: {row.prompt[-1]['content']}" for row in rows]
    assert [(each["authorization"], each["messages"][0]["content"]) for each in server.requests] == [
        (f"Bearer {KEY}", "Be brief.")
    ] * 8
    assert "system_prompt ('Be brief.' against not set)" in evaluate(status=2)


@pytest.mark.parametrize("failure", [(500, {}), (400, {}), (200, {"error": "busy"}), create_reply("", "abort")])
def test_a_failed_request_is_not_scored_and_the_command_resumes(tmp_path, server, evaluate, failure):
    server.respond = lambda _: create_reply("first") if len(server.requests) <= 2 else failure
    assert "the same command resumes" in evaluate("--concurrency", 1, "--retries", 1, status=2)
    assert not (tmp_path / "out" / "summary.json").exists()
    server.respond = lambda _: create_reply("second")
    evaluate()
    assert read_completions(tmp_path / "out") == ["first", "first", "second", "second"]
    assert "Already evaluated" in evaluate()


def test_credentials_are_neither_stored_nor_printed(tmp_path, cli, server, evaluate):
    url = server.url.replace("//", "//someone:password-1@") + "?token=token-2"
    server.respond = lambda _: (401, {"error": f"{KEY} password-1 token-2 rejected"})
    texts = [evaluate(url=url, status=2), evaluate(url=url.replace("http", "ftp"), status=2)]
    assert "*** *** *** rejected" in texts[0]
    server.respond = lambda _: create_reply("")
    texts += [evaluate(url=url), cli("report", tmp_path / "out")]
    texts += [file.read_text(errors="ignore") for file in (tmp_path / "out").rglob("*.*")]
    assert not any(secret in text for secret in (KEY, "someone", "password-1", "token-2") for text in texts)
    assert server.requests[-1]["path"] == "/v1/chat/completions?token=token-2"
    assert read_summary(tmp_path / "out")["settings"]["endpoint"] == server.url


def test_the_stop_string_stays_if_the_server_does_not_name_it(tmp_path, server, evaluate):
    server.respond = lambda body: create_reply("<answer>1" if "stop" in body else "<answer>1</answer> more")
    evaluate("--stop", "</answer>")
    assert read_completions(tmp_path / "out") == ["<answer>1</answer>"] * 4


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(("is_finished", "accuracy"), [(True, 0.25), (False, 0)])
def test_separate_reasoning_is_kept_and_is_never_the_answer(tmp_path, server, evaluate, field, is_finished, accuracy):
    answer = "<answer>3 + 11 + 72</answer>"
    server.respond = lambda _: create_reply(answer if is_finished else None, **{field: answer})
    evaluate()
    assert read_completions(tmp_path / "out")[0] == f"<think>{answer}" + f"</think>{answer}" * is_finished
    assert read_summary(tmp_path / "out")["accuracy"] == accuracy


@pytest.fixture
def vllm_url(tmp_path, request):
    pytest.importorskip("vllm")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", request.getfixturevalue("tiny_qwen3")]
    command += f"--host 127.0.0.1 --port {port} --api-key {KEY} --served-model-name tiny --dtype float32".split()
    command += [
        "--max-model-len=1024",
        "--max-num-batched-tokens=1024",
        "--enforce-eager",
        "--no-enable-chunked-prefill",
    ]
    log_file, environment = tmp_path / "server.log", os.environ | get_model_environment() | {"PYTHONUNBUFFERED": "1"}
    with log_file.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log_file.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log_file.read_text()[-3000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.launch
def test_vllm_serve_answers_as_transformers_does(tmp_path, cli, make_data, vllm_url, tiny_qwen3, monkeypatch):
    import transformers

    from data_builders.dataset_card import RAW_TEXT_TEMPLATE
    from tests.verl_puzzles.evaluation.test_with_vllm import MAX_TOKENS, generate_greedy_answers

    data = make_data(count=4, prompt_style="plain")
    command = ["eval", "--base-url", vllm_url, "--model", "tiny", "--data", data, "--max-tokens", MAX_TOKENS, "--out"]
    monkeypatch.setenv("OPENAI_API_KEY", "another-key")
    assert "401" in cli(*command, tmp_path / "rejected", status=2)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_qwen3)
    for mode, template in (("--no-raw", None), ("--raw", RAW_TEXT_TEMPLATE)):
        expected = generate_greedy_answers(model, GenerationConfig(str(tiny_qwen3), MAX_TOKENS, template), data)
        expected = [text.replace("\ufffd", "") for text in expected]  # vLLM withholds an incomplete last character
        stop = next(character for text in expected for character in text if character.isascii())
        stopped = ["".join(text.partition(stop)[:2]) for text in expected]
        for name, options, texts in (("full", [], expected), ("stop", ["--stop", stop], stopped)):
            directory = tmp_path / f"{name}{mode}"
            cli(*command, directory, mode, *options)
            assert [text.replace("\ufffd", "") for text in read_completions(directory)] == texts
            assert read_summary(directory)["lengths"]["tokens"]["max"] <= MAX_TOKENS
    cli(*command, tmp_path / "sampled", "--temperature", 1, "--samples", 2, "--top-k", 50)
    assert len(set(read_completions(tmp_path / "sampled"))) > 4
    assert "Not beyond guessing: sampled" in cli("report", tmp_path / "sampled")
