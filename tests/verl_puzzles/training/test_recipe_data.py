"""The recipes' data caches. The interpreter stub records each command, and launches nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from data_builders.files import hash_file
from data_builders.rows import count_rows

ROOT = Path(__file__).parents[3]
FROM_BASE, KNIGHTS = "countdown/run_qwen3_5_0_8b_base_fsdp.sh", "knights_knaves/run_smollm2_135m_fsdp.sh"
# Unless REAL_PYTHON is set, a data command only creates its files, and fails if they exist.
STUB = """#!/bin/bash
if [[ $3 == launch ]]; then printf '%s\\n' "$@"; exit; fi
echo "$4" >>commands.log
if [[ -n $REAL_PYTHON && $4 != generate ]]; then exec "$REAL_PYTHON" "$@"; fi
while [[ $1 != --out ]]; do shift; done
[[ ! -e $2/train.parquet ]] && mkdir -p "$2" && touch "$2"/{train,pool,imported,test_5}.parquet
"""


@pytest.fixture
def run_bash(tmp_path):
    """Returns the finished process, with the names of the `data` commands that it ran as `commands`."""
    stub, log = tmp_path / "python", tmp_path / "commands.log"
    stub.write_text(STUB)
    stub.chmod(0o755)

    def run(*arguments, **variables):
        log.write_text("")
        environment = {"PATH": os.environ["PATH"], "PYTHONPATH": ROOT, "VERL_PUZZLES_PYTHON": stub, **variables}
        result = subprocess.run(["bash", *arguments], env=environment, cwd=tmp_path, capture_output=True, text=True)
        result.commands = log.read_text().split()
        return result

    return run


@pytest.fixture
def run_recipe(run_bash):
    return lambda recipe, **variables: run_bash(ROOT / "recipes" / recipe, **variables)


def get_train_file(result):
    assert result.returncode == 0, result.stderr
    (override,) = [line for line in result.stdout.splitlines() if line.startswith("data.train_files=")]
    return override.partition("=")[2].strip("[]'")


def write_puzzles(path, row_count):
    path.parent.mkdir(exist_ok=True)
    path.write_text("nums,target\n" + "".join(f"{number} 2 3,{number + 5}\n" for number in range(row_count)))


def test_a_changed_source_is_imported_again_and_the_earlier_data_stays(run_recipe, tmp_path):
    directories = []
    for row_count in (60, 90):
        write_puzzles(tmp_path / "my set.csv", row_count)
        result = run_recipe(FROM_BASE, DATASET="my set.csv", REAL_PYTHON=sys.executable)
        directories.append((tmp_path / get_train_file(result)).parent)
    assert [sum(map(count_rows, directory.glob("*.parquet"))) for directory in directories] == [60, 90]


@pytest.mark.parametrize(("source", "file"), [("a.csv", "a.csv"), ("saved", "saved/train.csv")])
def test_the_cache_follows_content_and_not_time(run_recipe, tmp_path, source, file):
    results = []
    for row_count in (1, 1, 2, 1):
        write_puzzles(tmp_path / file, row_count)
        results.append(run_recipe(FROM_BASE, DATASET=source))
    assert [result.commands for result in results] == [["import", "split", "generate"], [], ["import", "split"], []]
    assert [get_train_file(result) == get_train_file(results[0]) for result in results] == [True, True, False, True]


@pytest.mark.parametrize(
    ("recipe", "first", "second"),
    [
        (FROM_BASE, {"SPLIT_SEED": "1"}, {"SPLIT_SEED": "2"}),
        (KNIGHTS, {"N_PEOPLE": "3"}, {"N_PEOPLE": "4"}),
        (KNIGHTS, {"TRAIN_PER_N": "3"}, {"TRAIN_PER_N": "4"}),
        (KNIGHTS, {"EVAL_PER_N": "3"}, {"EVAL_PER_N": "4"}),
    ],
)
def test_a_changed_option_never_reuses_data(run_recipe, recipe, first, second):
    cached = get_train_file(run_recipe(recipe, **first))
    assert get_train_file(run_recipe(recipe, **second)) != cached
    assert run_recipe(recipe, **first).commands == []
    # An explicit DATA_DIR selects a cached directory as it is.
    assert get_train_file(run_recipe(recipe, DATA_DIR=Path(cached).parent, **second)) == cached

    assert get_train_file(run_recipe(recipe, DATA_DIR="mine", **first)) == "mine/train.parquet"
    assert run_recipe(recipe, DATA_DIR="mine", **first).commands == []
    refused = run_recipe(recipe, DATA_DIR="mine", **second)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "delete mine/.train.parquet.data-dir-key" in refused.stderr


def test_a_data_dir_is_not_reused_for_another_prompt_style(run_recipe):
    assert run_recipe("countdown/run_smollm2_135m_fsdp.sh", DATA_DIR="mine").returncode == 0
    assert run_recipe("countdown/run_qwen3_0_6b_fsdp.sh", DATA_DIR="mine").returncode == 2


@pytest.mark.parametrize("recipe", [FROM_BASE, KNIGHTS])
def test_a_prepared_data_dir_is_used_as_it_is(run_recipe, tmp_path, recipe):
    (tmp_path / "train.parquet").touch()
    result = run_recipe(recipe, DATA_DIR=".")
    assert get_train_file(result) == "./train.parquet"
    assert set(result.commands) <= {"generate"}  # the five-number test


def test_a_version_0_1_import_is_reused_until_its_source_changes(run_recipe, tmp_path):
    write_puzzles(tmp_path / "a.csv", 1)
    imported = tmp_path / "data/a.csv-294432899"
    (imported / "seed-42").mkdir(parents=True)
    (imported / "imported.parquet").touch()
    (imported / "seed-42/train.parquet").touch()
    manifest = {"options": {"source_sha256": hash_file(tmp_path / "a.csv")}}
    (imported / "manifest.json").write_text(json.dumps(manifest, indent=2))
    result = run_recipe(FROM_BASE, DATASET="a.csv")
    assert ((tmp_path / get_train_file(result)).parents[1], result.commands) == (imported, ["generate"])
    write_puzzles(tmp_path / "a.csv", 2)
    assert (tmp_path / get_train_file(run_recipe(FROM_BASE, DATASET="a.csv"))).parents[1] != imported


@pytest.mark.parametrize("argument", ["a.csv", "name=a.csv"])
def test_build_once_refuses_a_changed_input(run_bash, tmp_path, argument):
    script = f'set -euo pipefail; source "$0"; build_once d/train.parquet generate --out d --exclude {argument}'
    statuses = []
    for row_count in (1, 1, 2):
        write_puzzles(tmp_path / "a.csv", row_count)
        statuses.append(run_bash("-c", script, ROOT / "recipes/common.sh").returncode)
    assert statuses == [0, 0, 2]


def test_a_killed_build_is_not_a_cache_hit(run_recipe, tmp_path):
    (tmp_path / get_train_file(run_recipe(KNIGHTS))).with_name(".unfinished.json").touch()
    assert run_recipe(KNIGHTS).commands == ["knights-knaves"]
