"""Progress on standard error: bars in a terminal, and a line for each tenth elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

OnProgress = Callable[[str, int, int], None]  # stage, done, total


@contextmanager
def progress(live: bool = True) -> Iterator[OnProgress]:
    """Without `live` nothing is drawn between calls, so no thread competes."""
    if not sys.stderr.isatty():
        yield _print_line
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), console=Console(stderr=True), auto_refresh=live
    ) as display:
        stages: dict[str, bars.TaskID] = {}

        def on_progress(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = display.add_task(stage, total=total)
            display.update(stages[stage], completed=done, refresh=not live)

        yield on_progress


def _print_line(stage: str, done: int, total: int) -> None:
    if done * 10 // total != (done - 1) * 10 // total:
        print(f"{stage}: {done}/{total}", file=sys.stderr, flush=True)
