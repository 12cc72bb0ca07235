"""The metrics of summary.json, computed from records. None depends on the order of the records."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from verl_puzzles.evaluation.baselines import compute_baselines, compute_concentration
from verl_puzzles.evaluation.intervals import compute_proportion_interval
from verl_puzzles.evaluation.problems import ProblemSet
from verl_puzzles.evaluation.records import Record

FLAGS = ("acc", "format_ok", "parsed", "right_inputs", "acc_reference")
DIFFICULTY_LEVELS = ("easy", "medium", "hard")


def compute_pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the probability that `k` of `samples`, drawn without replacement, include one of the `correct`."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def summarize(records: Sequence[Record], problems: ProblemSet) -> dict[str, Any]:
    """Return the metrics of `records` for all `problems`, and under `by` for each group that their task defines."""
    table = _RecordTable(records, problems)
    members: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    has_several_tasks = len({problem.task_name for problem in table.problems}) > 1
    has_several_sources = len({problem.row.data_source for problem in table.problems}) > 1
    for index, problem in enumerate(table.problems):
        solution_group = table.baselines.solution_groups[index]
        for grouping, group in (problem.groups | ({"solution": solution_group} if solution_group else {})).items():
            members[grouping][f"{problem.task_name} {group}" if has_several_tasks else group].append(index)
        if has_several_sources:
            members["data_source"][problem.row.data_source].append(index)
    by = {
        grouping: {group: table.compute_metrics(groups[group]) for group in sorted(groups, key=_get_natural_sort_key)}
        for grouping, groups in members.items()
    }
    return table.compute_metrics(range(len(table.problems))) | {"by": by}


def _get_natural_sort_key(name: str) -> list[Any]:
    name = re.sub("|".join(DIFFICULTY_LEVELS), lambda level: str(DIFFICULTY_LEVELS.index(level[0])), name)
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]


class _RecordTable:
    """Counts per problem and columns per record, computed once and sliced for each group."""

    def __init__(self, records: Sequence[Record], problem_set: ProblemSet) -> None:
        def get_column(name: str, dtype: type = float) -> np.ndarray:
            return np.array(list(map(attrgetter(name), records)), dtype=dtype)  # as a float, None becomes NaN

        index_by_id = {id: index for index, id in enumerate(sorted(problem_set.by_id))}
        self.problems = [problem_set.by_id[id] for id in index_by_id]
        self.problem_indices = np.array([index_by_id[record.id] for record in records])
        self.samples = np.bincount(self.problem_indices)
        self.baselines = compute_baselines(problem_set, int(self.samples.max()))
        flags = {name: get_column(name) for name in (*FLAGS, "acc_lenient")}
        flags["well_formed"] = flags["format_ok"] * flags["parsed"]
        flags["well_formed_correct"] = flags["well_formed"] * flags["acc"]
        finish_reasons = get_column("finish_reason", object)
        flags["truncated"] = np.where(np.equal(finish_reasons, np.array(None)), np.nan, finish_reasons == "length")
        self.counts = {name: np.bincount(self.problem_indices, values) for name, values in flags.items()}
        self.scores, self.tokens = get_column("score"), get_column("tokens")
        self.reasons, self.patterns = get_column("reason", object), get_column("template", object)
        self.characters = np.array([len(record.completion) for record in records])

    def compute_metrics(self, indices: Sequence[int]) -> dict[str, Any]:
        selected = np.asarray(indices)
        record_mask = np.isin(self.problem_indices, selected)
        samples, completions = self.samples[selected], int(record_mask.sum())
        # Each problem weighs the same, or sampling again after a wrong answer would change the accuracy.
        weights = self.samples.max() / self.samples
        totals, record_weights = np.full(len(selected), self.samples.max()), weights[self.problem_indices[record_mask]]
        counts = {name: values[selected] * weights[selected] for name, values in self.counts.items()}
        size_keys = {index: self.problems[index].size_key for index in indices}

        accuracy, accuracy_interval = _compute_rate(counts["acc"], totals)
        lenient, lenient_interval = _compute_rate(counts["acc_lenient"], totals)
        well_formed, well_formed_interval = _compute_rate(counts["well_formed_correct"], counts["well_formed"])
        rates = {name: _compute_rate(counts[name], totals) for name in (*FLAGS[1:], "truncated")}
        passes = {} if accuracy is None else _compute_passes(samples, self.counts["acc"][selected])
        reasons = self.reasons[record_mask]
        reason_weights = defaultdict(list)  # one pass: a custom reward can give every record its own reason
        for reason, weight in zip(reasons.tolist(), record_weights.tolist(), strict=True):
            reason_weights[reason].append(weight)

        def compute_mean(weighted_values: np.ndarray) -> float:
            return math.fsum(weighted_values.tolist()) / int(totals.sum())

        record_keys = map(size_keys.__getitem__, self.problem_indices[record_mask].tolist())
        answers = zip(record_keys, self.patterns[record_mask].tolist(), strict=True)
        return {
            "problems": len(selected),
            "completions": completions,
            "samples_per_problem": {"min": int(samples.min()), "max": int(samples.max())},
            "accuracy": accuracy,
            "accuracy_interval": accuracy_interval,
            "accuracy_lenient": lenient,
            "accuracy_lenient_interval": lenient_interval,
            "pass_at_k": {str(k): float(values.mean()) for k, values in passes.items()},
            "pass_at_k_intervals": {str(k): list(compute_proportion_interval(values)) for k, values in passes.items()},
            "accuracy_well_formed": well_formed,
            "accuracy_well_formed_interval": well_formed_interval,
            "rates": {name: rate for name, (rate, _) in rates.items()},
            "rate_intervals": {name: interval for name, (_, interval) in rates.items()},
            "mean_score": compute_mean(self.scores[record_mask] * record_weights),
            "reasons": {reason: compute_mean(np.array(reason_weights[reason])) for reason in sorted(reason_weights)},
            "lengths": {
                "tokens": _summarize_lengths(self.tokens[record_mask]),
                "characters": _summarize_lengths(self.characters[record_mask]),
            },
            "floors": self.baselines.summarize(selected, set(size_keys.values()), passes),
            "concentration": compute_concentration(answers),
        }


def _compute_rate(hits: np.ndarray, totals: np.ndarray) -> tuple[float | None, list[float] | None]:
    """A fraction of the completions and its interval, or None where there are none or a count is unknown."""
    if not totals.any() or np.isnan(hits).any():
        return None, None
    counted = totals > 0
    fractions = np.minimum(hits[counted] / totals[counted], 1)  # a weighted count can round up
    return min(float(hits.sum() / totals.sum()), 1.0), list(compute_proportion_interval(fractions, totals[counted]))


def _compute_passes(samples: np.ndarray, correct: np.ndarray) -> dict[int, np.ndarray]:
    """Each problem's pass@k, for the k that every problem has enough samples for."""
    min_samples = int(samples.min())
    k_values = {*range(1, 11), *(2**power for power in range(min_samples.bit_length())), 100, min_samples}
    outcomes = list(zip(samples.tolist(), correct.astype(int).tolist(), strict=True))
    passes = {}
    for k in sorted(k for k in k_values if k <= min_samples):
        probabilities = {outcome: compute_pass_at_k(*outcome, k) for outcome in set(outcomes)}
        passes[k] = np.array([probabilities[outcome] for outcome in outcomes])
    return passes


def _summarize_lengths(lengths: np.ndarray) -> dict[str, float] | None:
    if np.isnan(lengths).any():
        return None
    median, p95 = np.percentile(lengths, [50, 95])
    return {"mean": float(lengths.mean()), "median": float(median), "p95": float(p95), "max": float(lengths.max())}
