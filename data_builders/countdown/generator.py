"""Seeded, distinct, solvable puzzles of any size and range."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from math import comb
from pathlib import Path
from random import Random

from data_builders import dataset_directory, rows
from data_builders.countdown.plan import build_plan
from data_builders.countdown.puzzle import MAX_NUMBERS, MAX_STORED, Puzzle
from data_builders.countdown.solver import reachable_targets
from data_builders.countdown.table import TRAINING_SPLITS, create_table
from data_builders.countdown.task import TASK
from data_builders.errors import UserError
from data_builders.task import PromptStyle, get_task
from reward_fns.countdown import read_puzzle

Multiset = tuple[int, ...]

_BATCH_NODES = 500_000  # nodes evaluated per batch
_MAX_EMPTY_BATCHES = 10  # consecutive batches without a puzzle


@dataclass(frozen=True)
class GenerationRequest:
    """The ranges include both ends."""

    count: int
    size: int
    min_number: int
    max_number: int
    min_target: int
    max_target: int
    seed: int

    def __post_init__(self) -> None:
        _check_between("--count", self.count, 1, MAX_STORED)
        _check_between("--size", self.size, 2, MAX_NUMBERS)
        _check_between("--min-number", self.min_number, 0, MAX_STORED - MAX_NUMBERS)
        _check_between("--max-number", self.max_number, self.min_number, MAX_STORED - MAX_NUMBERS)
        _check_between("--min-target", self.min_target, -MAX_STORED, MAX_STORED)
        _check_between("--max-target", self.max_target, self.min_target, MAX_STORED)
        _check_between("--seed", self.seed, 0, MAX_STORED)  # Random reads -1 as 1
        if self.count > (capacity := self.multiset_count * (self.max_target - self.min_target + 1)):
            raise UserError(f"These ranges hold at most {capacity:,} puzzles. Lower --count or widen them.")

    @property
    def multiset_count(self) -> int:
        return comb(self.max_number - self.min_number + self.size, self.size)


def generate_puzzles(request: GenerationRequest, excluded: Collection[Multiset] = frozenset()) -> list[Puzzle]:
    """Return the puzzles of `request`: a uniform multiset outside `excluded`, then a uniform reachable target."""
    random = Random(request.seed)
    samples = (numbers for numbers in _sample_multisets(request, random) if numbers not in excluded)
    batch_size = max(1, _BATCH_NODES // max(len(build_plan(request.size).operator), 50))
    puzzles: list[Puzzle] = []
    rejected_count = 0
    # The targets have their own generator, which keeps a shorter file a prefix of a longer one.
    target_random = Random(random.getrandbits(64))
    while len(puzzles) < request.count and (multisets := list(islice(samples, batch_size))):
        found = [
            Puzzle(numbers, target_random.choice(targets)) for numbers, targets in _iter_reachable(multisets, request)
        ]
        puzzles += found
        rejected_count = 0 if found else rejected_count + len(multisets)
        if rejected_count >= max(_MAX_EMPTY_BATCHES * batch_size, 100):
            raise UserError(
                f"{rejected_count:,} consecutive number multisets reached no target from {request.min_target} to "
                f"{request.max_target}. Widen the targets, or bring them closer to the numbers."
            )
    if len(puzzles) < request.count:
        puzzles += list(islice(_iter_remaining_puzzles(puzzles, request, target_random), request.count - len(puzzles)))
    return puzzles[: request.count]


def build(
    out: Path,
    name: str,
    request: GenerationRequest,
    prompt_style: PromptStyle,
    exclude: Sequence[Path] = (),
    *,
    overwrite: bool = False,
    allow_overlap: bool = False,
) -> None:
    """Write the puzzles of `request` to `out`/`name`.parquet, in `prompt_style`.

    They use no number multiset of the files in `exclude` nor, without `allow_overlap`, of the other splits in `out`.
    """
    if not name or name != dataset_directory.normalize_split_name(name):
        raise UserError(f"--name {name!r} cannot name a split. Use letters, digits and _, and not `all`.")
    file = f"{name}.parquet"
    if (out / file).resolve() in [path.resolve() for path in exclude]:
        raise UserError(f"{out / file} is both the output and a file to exclude. Give another --name or --out.")
    excluded = {numbers for path in exclude for numbers in _read_multisets(path)}
    options = {
        "task": "countdown",
        "prompt_style": prompt_style.value,
        **asdict(request),
        "exclude": list(map(dataset_directory.identify_file, exclude)),
    }
    with dataset_directory.open_build(out, overwrite=overwrite, allow_overlap=allow_overlap) as directory:
        other_splits = [] if allow_overlap else dataset_directory.list_other_splits(out, [file])
        if overwrite or not dataset_directory.stage_earlier_build(out, directory, [file], options):
            puzzles = _generate_disjoint(request, excluded, other_splits)
            rows.write_table(directory / file, create_table(puzzles, split=name, prompt_style=prompt_style))
        dataset_directory.write_manifest(
            directory,
            title="Generated Countdown puzzles",
            description=(
                f"`{name}` holds distinct, solvable puzzles of {request.size} numbers from {request.min_number} to "
                f"{request.max_number}, with targets from {request.min_target} to {request.max_target}."
            ),
            splits={name: file},
            options=options,
            train_split=name if name in TRAINING_SPLITS else None,
            validation_split=None if name in TRAINING_SPLITS else name,
            raw_text=prompt_style.raw_text,
            disjoint_from=other_splits,
        )


def _generate_disjoint(
    request: GenerationRequest, excluded: set[Multiset], other_splits: Sequence[Path]
) -> list[Puzzle]:
    used = {numbers for path in other_splits for numbers in _read_multisets(path) if len(numbers) == request.size}
    try:
        return generate_puzzles(request, excluded | used)
    except UserError as error:
        if not used:
            raise
        raise UserError(
            f"{error} The other splits in {other_splits[0].parent} exclude {len(used):,} number multisets: generate "
            "the small splits first, or add --allow-overlap."
        ) from error


def _check_between(option: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise UserError(f"{option} is {value}, but must be {f'at least {low}' if value < low else f'at most {high}'}.")


def _sample_multisets(request: GenerationRequest, random: Random) -> Iterator[Multiset]:
    # Subtracting each one's rank maps sets of distinct numbers one to one onto multisets.
    population = range(request.min_number, request.max_number + request.size)
    seen: set[Multiset] = set()
    total = request.multiset_count
    while len(seen) < total:
        numbers = tuple([number - rank for rank, number in enumerate(sorted(random.sample(population, request.size)))])
        if numbers not in seen:
            seen.add(numbers)
            yield numbers


def _iter_reachable(multisets: list[Multiset], request: GenerationRequest) -> Iterator[tuple[Multiset, list[int]]]:
    reachable = reachable_targets(multisets, request.min_target, request.max_target)
    return ((numbers, targets) for numbers, targets in zip(multisets, reachable, strict=True) if targets)


def _iter_remaining_puzzles(
    first_puzzles: list[Puzzle], request: GenerationRequest, random: Random
) -> Iterator[Puzzle]:
    """The other targets of the same multisets: a second for each, then a third, and so on."""
    used = dict(first_puzzles)
    unused = dict(_iter_reachable(list(used), request))
    if (available := sum(map(len, unused.values()))) < request.count:
        raise UserError(
            f"These ranges hold only {available:,} solvable puzzles that are not excluded. Lower --count or widen them."
        )
    for numbers, targets in unused.items():
        targets.remove(used[numbers])
        random.shuffle(targets)
    while unused := {numbers: targets for numbers, targets in unused.items() if targets}:
        for numbers, targets in unused.items():
            yield Puzzle(numbers, targets.pop())


def _read_multisets(path: Path) -> Iterator[Multiset]:
    for number, (data_source, truth) in enumerate(rows.iter_truths(path), start=1):
        try:
            if get_task(data_source) is TASK:
                yield tuple(read_puzzle(truth)[0])
        except ValueError as error:
            raise UserError(f"{path}, row {number}: {error}") from error
