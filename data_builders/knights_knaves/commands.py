"""`verl-puzzles data knights-knaves`."""

from typing import Annotated

import typer

from data_builders.command_options import AllowOverlap, Out, Overwrite, print_row_count
from data_builders.knights_knaves.cells import DEFAULT_SIZES, BuildOptions, parse_sizes

data_app = typer.Typer()


@data_app.command("knights-knaves")
def build_dataset(
    out: Out,
    n_people: Annotated[str, typer.Option(metavar="SIZES", help="People per puzzle: 3,4,5 or 3-12.")] = DEFAULT_SIZES,
    train_per_n: Annotated[int, typer.Option(help="Training puzzles of each size.")] = BuildOptions.train_per_n,
    eval_per_n: Annotated[int, typer.Option(help="Evaluation puzzles of each size.")] = BuildOptions.eval_per_n,
    seed: Annotated[int, typer.Option(help="Every cell's seed is a hash of this one.")] = BuildOptions.seed,
    workers: Annotated[
        int | None, typer.Option(help="Worker processes; one per core by default. Does not affect the output.")
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FILE",
            help="An external test set: exclude its isomorphs, and write it as an additional split. Repeatable.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    allow_overlap: AllowOverlap = False,
) -> None:
    """Build Knights and Knaves training and evaluation files with no isomorphic puzzles between them."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from data_builders.knights_knaves.build import build

    options = BuildOptions(parse_sizes(n_people), train_per_n, eval_per_n, seed)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress_task = progress.add_task("Puzzles", total=options.row_count)
        stats = build(
            out,
            options,
            exclude=exclude or (),
            workers=workers,
            overwrite=overwrite,
            allow_overlap=allow_overlap,
            on_row=lambda: progress.advance(progress_task),
        )
    for split, summary in stats["splits"].items():
        print_row_count(out / f"{split}.parquet", summary["rows"])
    print(f"All {len(stats['overlap_checks'])} overlap checks found nothing; see {out / 'stats.json'}")
