"""Everything that can be found wrong before a trainer starts. Each module checks one subject."""

import sys


def print_status(outcome: str, text: str) -> None:
    """Print one line of the preflight's report. `outcome` is "ok" or "skipped"."""
    print(f"{outcome:<8}{text}", file=sys.stderr, flush=True)
