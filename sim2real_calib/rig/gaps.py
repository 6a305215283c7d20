"""Finds where a logger stalled, so that a rollout is not driven by commands that nobody knows."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sim2real_calib.arrays import Ints
from sim2real_calib.rig.signals import FEWEST_READINGS, Run

_GAP_PERIODS = 5


def gap_rows(run: Run) -> Ints:
    """Return the first row after each pause in which nothing was logged, but a command changed."""
    motion, periods_s = run.motion, np.diff(run.motion.time_s)
    longest_s = _GAP_PERIODS * np.median(periods_s)
    rows = 1 + np.flatnonzero(periods_s > longest_s)
    middles_s = (motion.time_s[rows - 1] + motion.time_s[rows]) / 2
    # Commands have stamps of their own, and may have been logged while the readings were not.
    sent_s, commands = motion.command_time_s, np.nan_to_num(motion.commands)
    after = np.searchsorted(sent_s, middles_s).clip(max=len(sent_s) - 1)
    before = (after - 1).clip(min=0)
    silent = (sent_s[after] > middles_s) & (sent_s[after] - sent_s[before] > longest_s)
    return np.asarray(rows[silent & (commands[after] != commands[before]).any(axis=1)])


def split_at_gaps(runs: Sequence[Run], most_runs: int) -> list[Run]:
    """Cut the runs at their longest gaps, and leave out the pieces that are too short to fit."""
    gaps = [
        (run.motion.time_s[row] - run.motion.time_s[row - 1], index, row)
        for index, run in enumerate(runs)
        for row in gap_rows(run).tolist()
    ]
    cuts = sorted(gaps, reverse=True)[: max(most_runs - len(runs), 0)]
    pieces = []
    for index, run in enumerate(runs):
        edges = [0, *sorted(row for _, owner, row in cuts if owner == index), len(run.logged_s)]
        spans = [(first, end) for first, end in pairwise(edges) if end - first >= FEWEST_READINGS]
        pieces += [run.part(first, end) for first, end in spans] or [run]
    return pieces
