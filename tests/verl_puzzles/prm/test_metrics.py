import json
from itertools import combinations
from statistics import fmean

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import mean_squared_error, roc_auc_score

from verl_puzzles.prm.evaluate import compute_summary, write_evaluation
from verl_puzzles.prm.options import Score, Split
from verl_puzzles.prm.rank import compare_selections, compute_best_of_n, list_candidate_counts, list_queries
from verl_puzzles.training.value_rows import Example, create_schema


def make_noisy_predictions(problems=40, rows=6):
    random = np.random.default_rng(1)
    values = random.integers(0, 9, problems * rows) / 8
    predicted = np.clip(values + random.normal(0, 0.3, len(values)), 0, 1).round(1)  # with ties
    return np.tile(np.arange(problems).astype(str), rows), values, predicted


def test_the_metrics_match_scikit_learn_and_scipy():
    ids, values, predicted = make_noisy_predictions()
    summary = compute_summary(ids, values, {"model": predicted, "constant": np.full(len(ids), values.mean())})
    model, constant = ({name: item["estimate"] for name, item in p.items()} for p in summary["predictors"].values())
    curve = summary["calibration"]["model"]
    assert model == pytest.approx(
        {
            "brier": mean_squared_error(values, predicted),
            "auroc": roc_auc_score(values >= 0.5, predicted),
            "rank_correlation": fmean(spearmanr(values[ids == id], predicted[ids == id])[0] for id in set(ids)),
            "calibration_error": sum(abs(item["predicted"] - item["value"]) * item["rows"] for item in curve)
            / len(ids),
        }
    )
    assert constant == pytest.approx(
        {"brier": values.var(), "auroc": 0.5, "rank_correlation": 0, "calibration_error": 0}
    )
    assert summary["brier_minus"]["constant"]["interval"][1] < 0


def test_copies_of_a_problems_rows_do_not_narrow_the_intervals():
    ids, values, predicted = make_noisy_predictions()
    once = compute_summary(ids, values, {"model": predicted})["predictors"]["model"]
    repeated = compute_summary(np.tile(ids, 5), np.tile(values, 5), {"model": np.tile(predicted, 5)})["predictors"][
        "model"
    ]
    for name, metric in once.items():
        assert metric["interval"][0] < metric["estimate"] < metric["interval"][1]
        assert repeated[name]["interval"] == pytest.approx(metric["interval"])


def test_renamed_copies_of_a_problem_do_not_narrow_the_intervals():
    ids, values, predicted = make_noisy_predictions()
    once = compute_summary(ids, values, {"model": predicted})
    renamed_ids = [*ids, *(f"{id} renamed" for id in ids)]
    group_ids = {id: id.split()[0] for id in renamed_ids}
    twice = compute_summary(renamed_ids, np.tile(values, 2), {"model": np.tile(predicted, 2)}, group_ids)
    assert (twice["problems"], twice["leak_groups"]) == (80, 40)
    assert twice["predictors"]["model"]["brier"]["interval"] == pytest.approx(
        once["predictors"]["model"]["brier"]["interval"]
    )


def test_an_undefined_metric_is_none():
    model = compute_summary(["a", "a"], np.array([0.2, 0.2]), {"model": np.array([0.1, 0.3])})["predictors"]["model"]
    assert model["auroc"] == model["rank_correlation"] == {"estimate": None, "interval": None}
    assert model["brier"] == {"estimate": pytest.approx(0.01), "interval": None}


@pytest.mark.parametrize("notes", [{}, {"mode": "none", "pass_rates": {"a": [0.25, 1.0], "b": [0.0]}}])
def test_the_pass_rate_baseline_comes_from_the_files_notes(tmp_path, notes):
    pq.write_table(create_schema(notes).empty_table(), tmp_path / "data.parquet")
    examples = [Example(id, index, None, 0.5, 1) for id, index in [("a", 1), ("a", 0), ("b", 0)]]
    write_evaluation(tmp_path / "eval", tmp_path / "data.parquet", examples, np.array([0.4, 0.5, 0.6]), {})
    columns = pq.read_table(tmp_path / "eval" / "predictions.parquet").to_pydict()
    assert columns.get("pass_rate") == ([1.0, 0.25, 0.0] if notes else None)
    assert len(json.loads((tmp_path / "eval" / "summary.json").read_text())["predictors"]) == 2 + bool(notes)
    assert (tmp_path / "eval" / "calibration.png").read_bytes().startswith(b"\x89PNG")


def test_best_of_n_is_the_mean_over_all_subsets():
    random = np.random.default_rng(2)
    for n in [1, 2, 3, 6] * 10:
        scores, correct = random.integers(0, 4, 6), random.random(6) < 0.5
        selections = [
            [index for index in item if scores[index] == max(scores[list(item)])] for item in combinations(range(6), n)
        ]
        assert compute_best_of_n(n, scores, correct) == pytest.approx(
            fmean(correct[tied].mean() for tied in selections)
        )


def test_a_perfect_scorer_reaches_pass_at_n_and_a_constant_one_random_selection():
    outcomes = (np.random.default_rng(3).random((50, 6)) < 0.3).tolist()
    counts = list_candidate_counts(6)
    perfect = {str(n): compare_selections(n, [[(correct, correct)] for correct in outcomes]) for n in counts}
    constant = {str(n): compare_selections(n, [[([0] * 6, correct)] for correct in outcomes]) for n in counts}
    assert list(perfect) == ["2", "4", "6"]
    for n in perfect:
        assert perfect[n]["best_of_n"]["accuracy"] == pytest.approx(perfect[n]["pass_at_n"]["accuracy"])
        assert constant[n]["best_of_n"]["accuracy"] == pytest.approx(np.mean(outcomes))
        assert perfect[n]["gain_over_random"]["low"] > 0 > constant[n]["gain_over_random"]["low"]


def test_a_sample_is_scored_by_its_full_text_or_its_prefixes():
    ends = {s: [query.characters for query in list_queries(0, "a\nb\nc\nd\ne", s, Split.LINES, 2)] for s in Score}
    assert ends == {"whole": [9], "mean": [4, 8, 9], "min": [4, 8, 9]}
