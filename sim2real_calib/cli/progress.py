"""Shows the stages of long work: a live bar in a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from sim2real_calib.activity import Activity


def stages() -> AbstractContextManager[Callable[[str], None]]:
    """Yield the function to call as each stage begins."""
    return _bars() if sys.stdout.isatty() else _lines()


@contextmanager
def _lines() -> Iterator[Callable[[str], None]]:
    def say(line: str) -> None:
        with suppress(BrokenPipeError):  # The work is worth finishing even if nobody watches.
            print(line, flush=True)

    with closing(Activity(say)) as activity:
        yield lambda stage: activity.begin(f"{stage}…")


@contextmanager
def _bars() -> Iterator[Callable[[str], None]]:
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    with Progress(BarColumn(20), TimeElapsedColumn(), text) as bars:

        def finish() -> None:
            for task in bars.task_ids[-1:]:
                bars.update(task, total=1, completed=1)

        def begin(stage: str) -> None:
            finish()
            bars.add_task(stage, total=None)

        yield begin
        finish()
