"""The `Task` of reasoning-gym rows, and `verl-puzzles data reasoning-gym`."""

from typing import Annotated, override

import typer

from data_builders.command_options import AllowOverlap, Out, Overwrite, print_row_count
from data_builders.task import Task, Truth


def build_dataset(
    tasks: Annotated[list[str], typer.Argument(metavar="NAME[:WEIGHT]...", help="Tasks; a weight is 1 by default.")],
    out: Out,
    train_size: Annotated[int, typer.Option(help="Training rows in total, divided by weight.")] = 10_000,
    eval_size: Annotated[int, typer.Option(help="Evaluation rows in total, divided equally.")] = 500,
    seed: Annotated[int, typer.Option(help="Every task's seeds are hashes of this one.")] = 42,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME.]KEY=VALUE", help="An option of one task, or of all that have it. Repeatable."),
    ] = None,
    overwrite: Overwrite = False,
    allow_overlap: AllowOverlap = False,
) -> None:
    """Build disjoint training and evaluation files from one reasoning-gym task or a weighted mix."""
    from rich.console import Console

    from data_builders.gym.build import build_mix, parse_mix

    with Console(stderr=True).status("Generating"):
        mix = parse_mix(tasks, option or [])
        notes = build_mix(out, mix, train_size, eval_size, seed, overwrite=overwrite, allow_overlap=allow_overlap)
    print_row_count(out / "train.parquet", train_size)
    print_row_count(out / "eval.parquet", eval_size)
    for note in notes:
        print(note)


class GymTask(Task):
    requires_object_truth = True

    @override
    def get_reference_completion(self, truth: Truth) -> str | None:
        return None if truth["answer"] is None else f"<answer>{truth['answer']}</answer>"

    @override
    def register_commands(self, app: typer.Typer, data_app: typer.Typer) -> None:
        data_app.command("reasoning-gym")(build_dataset)


TASK = GymTask()
