"""Shows the stages of long work: a live bar in a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Yield the function to call as each stage begins."""
    if not sys.stdout.isatty():
        yield lambda stage: print(f"{stage}…", flush=True)
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    with Progress(BarColumn(20), TimeElapsedColumn(), text) as bars:

        def begin(stage: str) -> None:
            for task in bars.task_ids[-1:]:
                bars.update(task, total=1, completed=1)
            bars.add_task(stage, total=None)

        yield begin
        bars.update(bars.task_ids[-1], total=1, completed=1)
