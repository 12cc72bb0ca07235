import json
from collections import Counter
from hashlib import sha256

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from data_builders.countdown.hash_splits import build
from data_builders.countdown.task import TASK
from data_builders.rows import read_rows
from reward_fns import compute_score

DIGESTS = {
    "pool": (102_497, "5ff4b35997c984a75129404582d91d6707088d08cdcff6ab50e7552cdc344ed1"),
    "dev": (500, "d1f2a68a13bbfc739b0fec48c04b3bd227f5db598c5abe0dcbdc1b26124b1fbd"),
    "dev200": (200, "b7c2faaded7c7dc87ac784509a2ee0d61c3e1cc90e6b7a1e0b4bdc0b31fcdc96"),
    "test_id": (1000, "a1545b882cda015813b07235da668832aa710d4782e194bbba6de4181f515c4d"),
    "test_ood_target": (1000, "c3913b64e6853859245e12455ddb2b7c00105fcbfc31aa304e433055a9d9f78c"),
    "test_ood_4": (1000, "36cb334954db3d97a24592f0d86bb673cf72d01ae91d47740c2954afee66bef0"),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("countdown")
    build(out)
    return out


def read_field(directory, split, name):
    return pc.struct_field(pq.read_table(directory / f"{split}.parquet")["extra_info"], name).to_pylist()


@pytest.mark.parametrize("split", DIGESTS)
def test_the_splits_have_the_published_puzzles(directory, split):
    ids = read_field(directory, split, "id")
    assert (len(ids), sha256("\n".join(ids).encode()).hexdigest()) == DIGESTS[split]
    assert read_field(directory, split, "index") == list(range(len(ids)))


def test_a_rebuild_gives_the_same_bytes(directory, tmp_path, run_cli):
    status, stdout, _ = run_cli("data", "countdown", "--out", tmp_path)
    assert status == 0
    assert "102,497 rows" in stdout
    assert (tmp_path / "manifest.json").read_bytes() == (directory / "manifest.json").read_bytes()


def test_a_row_has_the_published_content(directory):
    row = read_rows(directory / "dev200.parquet")[0]
    assert row.data_source == "countdown_dev200"
    assert json.loads(row.ground_truth) == {"id": "cd3:21-30-48=99", "numbers": [21, 30, 48], "target": 99}
    assert [message["content"] for message in row.prompt] == [
        "You are a careful assistant that solves arithmetic puzzles.",
        "Using the numbers [21, 30, 48], create an arithmetic expression that equals 99. Use every number exactly "
        "once. You may use +, -, *, / and parentheses. Show brief reasoning. End with the expression alone between "
        "answer tags, for example <answer>(100 - 75) * 60</answer>.",
    ]


@pytest.mark.parametrize("split", ["dev", "test_ood_target", "test_ood_4"])
def test_the_verifier_accepts_every_reference(directory, split):
    for row in read_rows(directory / f"{split}.parquet"):
        answer = f"<answer>{row.extra_info['reference_expression']}</answer>"
        assert compute_score(row.data_source, answer, row.ground_truth)["acc"] == 1.0


def test_raw_files_keep_five_plain_columns(directory):
    three, four = (pq.read_table(directory / "raw" / f"countdown_{size}.parquet") for size in (3, 4))
    assert three.slice(0, 1).to_pylist() == [
        {"prompt_id": "cd3:12-27-42=27", "numbers": [12, 27, 42], "target": 27, "n_numbers": 3, "split": "pool"}
    ]
    assert Counter(three["split"].to_pylist()) == {
        split: DIGESTS[split][0] for split in ("pool", "dev", "test_id", "test_ood_target")
    }
    assert four["prompt_id"].to_pylist() == read_field(directory, "test_ood_4", "id")


def test_every_difficulty_is_frequent_in_the_pool(directory):
    bands = Counter(read_field(directory, "pool", "difficulty"))
    assert bands.keys() == {"easy", "medium", "hard"}
    assert min(bands.values()) > 0.15 * bands.total()


def test_the_baselines_of_dev200(directory):
    truths = [row.truth for row in read_rows(directory / "dev200.parquet")]
    assert sum(map(TASK.compute_random_accuracy, truths)) / 200 == pytest.approx(0.0375)
    patterns = Counter(pattern for truth in truths for pattern in TASK.get_solving_patterns(truth))
    assert patterns.most_common(1) == [("c + b - a", 0.22 * 200)]
