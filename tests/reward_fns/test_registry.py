import importlib.metadata
import importlib.util
import subprocess
import sys
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest

import reward_fns
from reward_fns import PluginError, compute_score, find_task_spec, get_task_spec, is_correct_lenient, list_task_specs

COUNTDOWN = ("countdown_dev", "<answer>8 - 3</answer>", {"numbers": [8, 3], "target": 5})
PLUGIN_SOURCE = """
from reward_fns import TaskSpec

def return_ground_truth(data_source, solution_str, ground_truth, extra_info):
    return ground_truth

def return_arguments(**arguments):
    return {"score": 0, "arguments": arguments}

def score_word(data_source, solution_str, ground_truth, extra_info, profile="binary", bonus=0):
    return float(solution_str == ground_truth) + bonus

SPEC = TaskSpec(
    "words",
    "words",
    score_word,
    options={"bonus": (0, 2), "profile": ("binary", "smooth")},
    is_correct_lenient=lambda final_text, ground_truth: final_text.lower() == ground_truth,
    builder="word_task:TASK",
)
NUMBER = 3
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Return a function that adds a distribution with the given entry points to `sys.path`."""

    def install_distribution(distribution_name="word_task", **entries):
        directory = tmp_path / f"{distribution_name}-1.0.dist-info"
        directory.mkdir()
        (directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution_name}\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in entries.items()]
        (directory / "entry_points.txt").write_text("\n".join(["[verl_puzzles.tasks]", *lines]))
        importlib.metadata.MetadataPathFinder().invalidate_caches()
        reward_fns.REGISTRY.clear_cache()

    (tmp_path / "word_task.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield install_distribution
    sys.modules.pop("word_task", None)
    reward_fns.REGISTRY.clear_cache()


def test_built_in_specs():
    assert [(spec.name, spec.data_source_prefix, spec.builder) for spec in list_task_specs()[:2]] == [
        ("countdown", "countdown", "data_builders.countdown.task:TASK"),
        ("knights_knaves", "knights_and_knaves", "data_builders.knights_knaves.task:TASK"),
    ]
    assert [find_task_spec(data_source) for data_source in ("unknown", "", None, ["countdown"])] == [None] * 4
    with pytest.raises(FrozenInstanceError):
        get_task_spec("countdown").name = "other"


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (1, {"score": 1.0, "acc": 1.0}),
        (True, {"score": 1.0, "acc": 1.0}),
        (0.99, {"score": 0.99, "acc": 0.0}),
        ({"score": 2, "pred": "a"}, {"score": 2.0, "acc": 1.0, "pred": "a"}),
        ({"score": 2, "acc": False}, {"score": 2.0, "acc": 0.0}),
        ({"score": 0.5, "acc": 1}, {"score": 0.5, "acc": 1.0}),
    ],
)
def test_a_bare_function_gives_score_and_acc(install_plugin, returned, expected):
    install_plugin(echo="word_task:return_ground_truth")
    result = compute_score("echo_dev", "", returned)
    assert result == expected
    assert type(result["score"]) is type(result["acc"]) is float
    assert is_correct_lenient("echo_dev", "", returned) is (expected["acc"] == 1)


@pytest.mark.parametrize("returned", [None, "1", float("nan"), {"acc": 1}, {"score": 1, "acc": None}])
def test_an_invalid_result_raises(install_plugin, returned):
    install_plugin(echo="word_task:return_ground_truth")
    with pytest.raises(ValueError, match=r"task 'echo' returned .* finite number"):
        compute_score("echo", "", returned)


def test_a_bare_function_receives_verls_arguments_and_no_options(install_plugin):
    install_plugin(echo="word_task:return_arguments")
    arguments = {"data_source": "echo_1", "solution_str": "<think>a", "ground_truth": "b", "extra_info": {"index": 1}}
    assert compute_score(**arguments, profile="shaped", think_tag="prompt")["arguments"] == arguments
    assert compute_score("echo", "", "")["arguments"]["extra_info"] == {}


def test_a_task_spec_supplies_options_a_lenient_rule_and_a_builder(install_plugin):
    install_plugin(words="word_task:SPEC")
    assert get_task_spec("words_eval").builder == "word_task:TASK"
    assert compute_score("words", "cat", "cat", bonus=2, rule="reference")["score"] == 3
    assert compute_score(*COUNTDOWN, bonus=2)["score"] == 1
    assert [is_correct_lenient("words", text, "cat") for text in ("</think>CAT", "<think>CAT", "dog")] == [1, 0, 0]
    with pytest.raises(ValueError, match="bonus 1: choose one of 0, 2"):
        compute_score(*COUNTDOWN, bonus=1)
    with pytest.raises(ValueError, match="profile 'smooth': choose one of binary, shaped"):
        compute_score(*COUNTDOWN, profile="smooth")


def test_the_longest_prefix_wins(install_plugin):
    install_plugin(**dict.fromkeys(["count", "countdown_hard"], "word_task:return_arguments"))
    names = [reward_fns.get_task_name(source) for source in ("counting", "countdown_dev", "countdown_hard_dev")]
    assert names == ["count", "countdown", "countdown_hard"]
    assert [spec.name for spec in list_task_specs()] == [*reward_fns.TASK_NAMES, "count", "countdown_hard"]
    with pytest.raises(ValueError, match="or 'count' or 'countdown_hard'"):
        get_task_spec("other")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("absent_module:score", "ModuleNotFoundError"),
        ("word_task:absent", "AttributeError"),
        ("word_task:NUMBER", "expected a scoring function or a TaskSpec"),
        ("word_task:SPEC", "set its name and data_source_prefix to the entry point's name"),
    ],
)
def test_an_invalid_plugin_raises_only_for_its_own_rows(install_plugin, target, message):
    install_plugin(sums=target)
    assert compute_score(*COUNTDOWN, rule="reference")["acc"] == 1
    with pytest.raises(PluginError, match=f"task 'sums' .{target} from the package word_task.: {message}"):
        find_task_spec("sums_dev")


def test_a_duplicate_name_raises(install_plugin):
    install_plugin(**dict.fromkeys(["words", "countdown", "knights_knaves"], "word_task:score_word"))
    install_plugin("second_task", words="word_task:SPEC")
    with pytest.raises(PluginError, match=r"'words' is registered more than once(?=.*word_task)(?=.*second_task)"):
        get_task_spec("words")
    for data_source in ("countdown_dev", "knights_knaves"):
        with pytest.raises(PluginError, match="more than once: the built-in task and word_task:score_word"):
            get_task_spec(data_source)


def test_entry_points_are_scanned_once_and_imported_on_first_use(install_plugin, monkeypatch):
    install_plugin(words="word_task:SPEC")
    compute_score(*COUNTDOWN, profile="shaped", rule="reference", think_tag="response")
    assert "word_task" not in sys.modules
    monkeypatch.delattr(importlib.metadata, "entry_points")
    assert find_task_spec("unknown") is None
    assert get_task_spec("words_train") is get_task_spec("words_eval")


def test_import_does_not_scan_entry_points():
    program = "import sys, reward_fns; print('importlib.metadata' in sys.modules)"
    directory = Path(reward_fns.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-S", "-c", program], cwd=directory, text=True) == "False\n"


def test_a_copy_loaded_by_file_path_accepts_the_installed_task_spec_class(install_plugin):
    install_plugin(words="word_task:SPEC")
    module_spec = importlib.util.spec_from_file_location("reward_fns_copy", reward_fns.__file__)
    module = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    assert module.TaskSpec is not reward_fns.TaskSpec
    assert module.compute_score("words", "cat", "cat") == {"score": 1, "acc": 1}
