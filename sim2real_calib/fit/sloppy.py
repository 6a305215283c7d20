"""Says which parameters the data cannot tell apart."""

from collections.abc import Iterator, Sequence

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.fit.posterior import Posterior

_STRONG = 0.7
_MOST_PAIRS = 12
_MOST_DIRECTIONS = 4
_LEAST_SHARED = 2.0
"""A direction must carry the variance of this many parameters to be worth a sentence."""


def correlations(posterior: Posterior) -> list[tuple[str, str, float]]:
    """Return the most strongly correlated pairs, but for one parameter in two joints."""
    labels, matrix = _correlation(posterior)
    pairs = [
        (_title(*labels[a]), _title(*labels[b]), round(float(matrix[a, b]), 2))
        for a, b in zip(*np.nonzero(np.abs(np.triu(matrix, 1)) > _STRONG), strict=True)
        if labels[a][0] != labels[b][0] or labels[a][0] == "offset"
    ]
    return sorted(pairs, key=lambda pair: -abs(pair[2]))[:_MOST_PAIRS]


def sloppy_directions(posterior: Posterior) -> Iterator[str]:
    """Yield a sentence for each group of parameters that can move together unnoticed."""
    labels, matrix = _correlation(posterior)
    shares, directions = np.linalg.eigh(matrix)
    for index in np.flatnonzero(shares > _LEAST_SHARED)[::-1][:_MOST_DIRECTIONS]:
        direction = directions[:, index] / directions[np.abs(directions[:, index]).argmax(), index]
        rising, falling = (
            _names([label for label, x in zip(labels, direction, strict=True) if side * x > 0.65])
            for side in (1, -1)
        )
        against = f", if these fall: {falling}" if falling else ""
        yield f"The motion hardly changes when these rise together: {rising}{against}."


def _correlation(posterior: Posterior) -> tuple[list[tuple[str, str]], Floats]:
    rows = {
        (name, JOINTS[index] if len(axes) > 1 else ""): axis
        for name, axes in posterior.space.axes.items()
        for index, axis in enumerate(axes)
        if axis.any()
    }
    axes = np.array([*rows.values()])
    covariance = axes @ posterior.covariance @ axes.T
    sigmas = np.sqrt(np.diag(covariance))
    return list(rows), covariance / np.outer(sigmas, sigmas)


def _title(name: str, joint: str) -> str:
    return f"{joint}.{name}" if joint else name


def _names(labels: Sequence[tuple[str, str]]) -> str:
    phrases = []
    for name in dict.fromkeys(name for name, _ in labels):
        joints = [joint for other, joint in labels if other == name and joint]
        where = "most joints" if len(joints) > 3 else ", ".join(joints)
        phrases.append(name.replace("_", " ") + (f" ({where})" if joints else ""))
    return ", ".join(phrases)
