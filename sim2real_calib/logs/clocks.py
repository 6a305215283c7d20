"""Puts a bag's topics on one clock, though their stamps may be zero or from other machines."""

from collections.abc import Sequence

import numpy as np

from sim2real_calib.arrays import Ints
from sim2real_calib.logs.joint_messages import TRAJECTORY
from sim2real_calib.logs.streams import Stream

_EARLIEST_NS, _LATEST_NS = -2_000_000, 50_000_000
"""A message on the recorder's clock arrives within these times of its stamp."""
_STEADY_NS = 100_000_000


def common_times_ns(streams: Sequence[Stream]) -> tuple[list[Ints], list[str]]:
    """Return the time of each stream's messages, and notes on those whose stamps did not serve."""
    lags_ns = [stream.log_ns - stream.stamps_ns if _stamped(stream) else None for stream in streams]
    medians_ns = [np.median(each) for each in lags_ns if each is not None]
    if len(medians_ns) == len(streams) and np.ptp(medians_ns) < _LATEST_NS:
        return [stream.stamps_ns for stream in streams], []
    times_ns, arrived, shifted = [], [], []
    for stream, lag_ns in zip(streams, lags_ns, strict=True):
        if lag_ns is None or np.ptp(np.quantile(lag_ns, (0.1, 0.9))) > _STEADY_NS:
            times_ns.append(stream.log_ns)
            arrived.append(stream.name)
        elif _EARLIEST_NS < np.median(lag_ns) < _LATEST_NS:
            times_ns.append(stream.stamps_ns)
        else:
            # The quickest messages show the clocks' difference best.
            times_ns.append(stream.stamps_ns + np.sort(lag_ns)[len(lag_ns) // 20])
            shifted.append(stream.name)
    causes = {"Timed by arrival at the recorder": arrived, "Stamped by another clock": shifted}
    return times_ns, [
        f"{cause}, so the delay is less certain: {', '.join(names)}."
        for cause, names in causes.items()
        if names
    ]


def _stamped(stream: Stream) -> bool:
    """A trajectory's stamp says when to start it, and not when it was sent."""
    stamps_ns = stream.stamps_ns
    ticking = stamps_ns.all() and len(np.unique(stamps_ns)) > 0.4 * len(stamps_ns)
    return bool(ticking) and stream.raw.type != TRAJECTORY
