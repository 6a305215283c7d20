"""Fits and checks in a process of their own, since in a thread they would hold the GIL."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from sim2real_calib.errors import CalibError

type Progress = Callable[[str], None]

_BACKGROUND_NICENESS = 10  # As the command `nice` has by default.


class Worker:
    """Runs one job at a time. Poll it for progress and for the result."""

    def __init__(self, background: bool) -> None:
        """A ``background`` worker runs beside a moving arm, so it gives way to the arm's driver."""
        context = multiprocessing.get_context("spawn")  # A fork would copy the locks of DDS.
        self._pipe, self._far_end = context.Pipe()
        self._process = context.Process(target=_work, args=(self._far_end, background))
        self._done: Callable[[Any], None] | None = None

    @property
    def busy(self) -> bool:
        return self._done is not None

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    def submit[T](self, job: Callable[[Progress], T], done: Callable[[T], None]) -> None:
        """Begin a job that can be pickled. A later ``poll`` gives its result to ``done``."""
        if self._process.pid is None:  # Only now, so that its imports do not slow a moving arm.
            self._process.start()
            self._far_end.close()
        self._done = done
        with suppress(BrokenPipeError):  # The next poll reports it.
            self._pipe.send(job)

    def poll(self, progress: Progress) -> None:
        """Pass on the progress so far, and then the result or the job's ``CalibError``."""
        while (done := self._done) and self._pipe.poll():
            try:
                kind, content = self._pipe.recv()
            except (EOFError, ConnectionError):
                kind, content = "error", CalibError("the fit ended without a result")
            if kind == "progress":
                progress(content)
                continue
            self._done = None
            if kind == "error":
                raise content
            done(content)

    def close(self) -> None:
        if self.alive:
            self._process.terminate()
            self._process.join()
        self._pipe.close()


def _work(pipe: Connection, background: bool) -> None:
    if background:
        os.nice(_BACKGROUND_NICENESS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The node decides.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Lets a fit clear up its files.
    with suppress(EOFError):
        while job := pipe.recv():
            try:
                pipe.send(("result", job(lambda line: pipe.send(("progress", line)))))
            except CalibError as error:
                pipe.send(("error", error))
