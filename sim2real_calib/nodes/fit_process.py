"""A calibration in a process of its own, since in a thread it would hold the executor's GIL."""

import multiprocessing
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from sim2real_calib.errors import CalibError


class FitProcess:
    """Starts at once. Poll it for progress and for the result."""

    def __init__(self, bag: Path, out: Path, model: Path | None, prior: Path | None) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would copy the locks of DDS.
        self._news, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(bag, out, model, prior, sender))
        self._process.start()
        sender.close()

    def poll(self, progress: Callable[[str], None]) -> str | None:
        """Pass on the progress so far, and return the summary once there is one."""
        while self._news.poll():
            try:
                kind, content = self._news.recv()
            except EOFError:
                raise CalibError("the fit ended without a result; the bag is kept") from None
            if kind == "error":
                raise content
            if kind == "summary":
                return str(content)
            progress(content)
        return None

    def close(self) -> None:
        self._process.terminate()
        self._process.join()
        self._news.close()


def _work(bag: Path, out: Path, model: Path | None, prior: Path | None, news: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The node decides.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Lets the fit clear up its files.
    from sim2real_calib.calibrate import calibrate
    from sim2real_calib.export.summary import summarise

    try:
        calibrate(
            [bag],
            out,
            model=model,
            prior=prior,
            progress=lambda line: news.send(("progress", line)),
        )
        news.send(("summary", summarise(out)))
    except CalibError as error:
        news.send(("error", error))
