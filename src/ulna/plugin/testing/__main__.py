"""The test kit's command."""

from __future__ import annotations

import fnmatch
import logging
from collections import Counter

import click

from ulna.errors import Error
from ulna.plugin.testing import CASES, check


@click.command()
@click.argument("backend")
@click.option("--only", default="*", metavar="PATTERN", help="Cases to run, such as 'Convolution/*' or '*/int8'.")
@click.option("--steps", default=0, type=click.IntRange(0), help="How many codes a quantized result may be away.")
@click.option("--verbose", "-v", is_flag=True, help="List the cases that passed or were declined too.")
def main(backend: str, only: str, steps: int, verbose: bool) -> None:
    """Run the operator table on BACKEND against reference. It fails if a case does, or if none passes."""
    logging.getLogger("ulna").setLevel(logging.ERROR)  # Each fault is in its case's outcome.
    if not (cases := fnmatch.filter(CASES, only)):
        raise click.ClickException(f"no case matches {only!r}; they have names such as {CASES[0]!r}")
    counts: Counter[str] = Counter()
    reported = set()
    for case in cases:
        try:
            outcome = check(backend, case, steps=steps)
        except Error as error:
            raise click.ClickException(str(error)) from error
        counts[outcome.status] += 1
        if verbose or (outcome.status == "failed" and outcome.reason not in reported):
            click.echo(f"{outcome.status:8} {case}  {outcome.reason}".rstrip())
            reported.add(outcome.reason)
    click.echo(", ".join(f"{counts[status]} {status}" for status in ("passed", "declined", "failed")))
    raise SystemExit(bool(counts["failed"] or not counts["passed"]))


if __name__ == "__main__":
    main()
