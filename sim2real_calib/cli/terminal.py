"""What the commands show and ask: the stages of long work, and a yes before an arm moves."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

from sim2real_calib.activity import Activity
from sim2real_calib.errors import CalibError, InputError

BAR_COLUMNS = 20

type BeginStage = Callable[[str], None]


def stages() -> AbstractContextManager[BeginStage]:
    """Yield the function to call as each stage begins. A terminal gets bars, and a pipe lines."""
    return _bars() if sys.stdout.isatty() else _lines()


def confirm(arguments: Namespace, question: str) -> None:
    """Return only after a yes, without which no command moves or releases an arm."""
    if arguments.yes:
        return
    try:
        answer = input(f"{question} [y/N] ")
    except EOFError:
        raise InputError("nobody can answer here. Add --yes to go ahead.") from None
    except KeyboardInterrupt:
        print(file=sys.stderr)
        answer = "no"
    if answer.strip().lower() not in ("y", "yes"):
        raise CalibError("the arm was not moved")


def joint_heading(joint: str) -> str:
    """Shorten a joint's name to one word, so that a table of six fits in 80 columns."""
    return joint.removesuffix("_flex").rpartition("_")[2]


@contextmanager
def _lines() -> Iterator[BeginStage]:
    def say(line: str) -> None:
        with suppress(BrokenPipeError):  # The work is worth finishing even if nobody watches.
            print(line, flush=True)

    with closing(Activity(say)) as activity:
        yield lambda stage: activity.begin(f"{stage}…")


@contextmanager
def _bars() -> Iterator[BeginStage]:
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    with Progress(BarColumn(BAR_COLUMNS), TimeElapsedColumn(), text) as bars:

        def finish() -> None:
            for task in bars.task_ids[-1:]:
                bars.update(task, total=1, completed=1)

        def begin(stage: str) -> None:
            finish()
            bars.add_task(stage, total=None)

        yield begin
        finish()
