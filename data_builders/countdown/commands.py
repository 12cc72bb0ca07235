"""`verl-puzzles solve` and the Countdown commands of `verl-puzzles data`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from data_builders.command_options import AllowOverlap, Out, Overwrite, Style, print_row_count
from data_builders.countdown.puzzle import MAX_NUMBERS, check_numbers
from data_builders.errors import UserError
from data_builders.task import PromptStyle

app = typer.Typer()
data_app = typer.Typer()


# Without the setting, a negative number would be reported as an unknown option.
@app.command(context_settings={"ignore_unknown_options": True})
def solve(
    numbers: Annotated[list[int], typer.Argument(help=f"Up to {MAX_NUMBERS} non-negative integers.")],
    target: Annotated[int, typer.Option(help="The integer to make.")],
) -> None:
    """Solve a Countdown puzzle exactly. Exits 1 when it has no solution."""
    try:
        check_numbers(tuple(numbers))
    except ValueError as error:
        raise UserError(f"Cannot solve this: {error}.") from error
    from data_builders.countdown import solver

    solution = solver.solve(numbers, target)
    if solution is None:
        print(f"No expression makes {target} from {', '.join(map(str, numbers))}.", file=sys.stderr)
        raise typer.Exit(1)
    print(solution.expression)


@data_app.command("countdown")
def build_hash_splits(
    out: Out, prompt_style: Style = PromptStyle.CHAT, overwrite: Overwrite = False, allow_overlap: AllowOverlap = False
) -> None:
    """Build the six hash-defined Countdown splits."""
    from data_builders.countdown.hash_splits import build

    for split, count in build(out, prompt_style, overwrite=overwrite, allow_overlap=allow_overlap).items():
        print_row_count(out / f"{split}.parquet", count)


@data_app.command()
def generate(
    out: Out,
    name: Annotated[str, typer.Option(metavar="SPLIT", help="Writes DIR/SPLIT.parquet.")] = "generated",
    count: Annotated[int, typer.Option(help="How many puzzles.")] = 1000,
    size: Annotated[int, typer.Option(help=f"Numbers in each puzzle, 2 to {MAX_NUMBERS}.")] = 3,
    min_number: int = 1,
    max_number: int = 50,
    min_target: int = 10,
    max_target: int = 100,
    seed: int = 0,
    prompt_style: Style = PromptStyle.CHAT,
    exclude: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Use no number multiset that this verl parquet has. Repeatable."),
    ] = None,
    overwrite: Overwrite = False,
    allow_overlap: AllowOverlap = False,
) -> None:
    """Generate distinct, solvable Countdown puzzles, disjoint from DIR's other splits. The ranges include both ends."""
    from data_builders.countdown.generator import GenerationRequest, build

    request = GenerationRequest(count, size, min_number, max_number, min_target, max_target, seed)
    build(out, name, request, prompt_style, exclude or [], overwrite=overwrite, allow_overlap=allow_overlap)
    print_row_count(out / f"{name}.parquet", count)
