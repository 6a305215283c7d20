"""The parts of calibration.json and report.html that are the same for every model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from msgspec.structs import asdict

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.estimation.posterior import Labels, Posterior, sloppy_groups
from sim2real_calib.manifest import Manifest, ResidualGain
from sim2real_calib.model.residual import Learned

type Document = dict[str, Any]

_PAGES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("page")),
    autoescape=True,
    undefined=StrictUndefined,
)
_PAGES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


@dataclass(frozen=True)
class ReportConfig:
    """How much a report shows, so that its page stays small. Tuned by judgement."""

    traces: int = 8  # Stretches of motion that are plotted.
    points: int = 1100  # In each line of a plot.
    channels: int = 12  # Of a fit with --parameters.
    segments: int = 40  # Rows of errors by segment, which calibration.json holds too.
    highest_hz: float = 10.0  # Of the spectra.
    listed_joints: int = 3  # More than these are called "most joints".
    highest_odds: int = 1000  # A sign's odds are given up to this.


REPORT = ReportConfig()


def render(page: str, context: Document, manifest: Manifest | None = None) -> str:
    """Fill a template from page/, which also sees each field of the manifest by its name."""
    return _PAGES.get_template(page).render((asdict(manifest) if manifest else {}) | context)


def some_traces[T](traces: Sequence[T]) -> Sequence[T]:
    """Return evenly spread ones, few enough to plot."""
    return traces[:: math.ceil(len(traces) / REPORT.traces)]


def some_rows(time_s: Floats, start_s: float) -> Ints:
    """Return evenly spread rows from ``start_s`` on, few enough to plot."""
    rows = np.flatnonzero(time_s >= start_s)
    return rows[:: math.ceil(len(rows) / REPORT.points)]


def panel(title: str, across: Floats, lines: Mapping[str, Floats], digits: int) -> Document:
    """Return a plot of several lines, as the page's script takes it."""
    rounded = {key: plotted(values, digits) for key, values in lines.items()}
    return {"title": title, "across": across.tolist(), "lines": rounded}


def plotted(values: Floats, digits: int) -> list[float | None]:
    return [None if math.isnan(x) else x for x in values.round(digits).tolist()]


def short_name(log: str) -> str:
    """Return a log's file name, with its folder if it is one of the many called "bag"."""
    path = Path(log)
    return f"{path.parent.name}/bag".lstrip("/") if path.name == "bag" else path.name or log


def significant(value: float) -> float:
    """Round to the six digits that calibration.json keeps."""
    return float(f"{value:.6g}") if abs(value) > 1e-12 else 0.0


def versions(*packages: str) -> dict[str, str]:
    return {name: version(name) for name in ("sim2real_calib", "mujoco", *packages, "numpy")}


def residual_gains(
    learned: Learned | None, channels: Sequence[str]
) -> dict[str, ResidualGain] | None:
    if learned is None:
        return None
    rows = zip(channels, learned.kept, learned.rms_before, learned.rms_after, strict=True)
    return {
        name: ResidualGain(bool(kept), significant(before), significant(after))
        for name, kept, before, after in rows
        if np.isfinite(before)
    }


def sloppy_directions(posterior: Posterior, joints: Sequence[str] = ()) -> Iterator[str]:
    """Yield a sentence for each group of parameters that can move together unnoticed."""
    for rising, falling in sloppy_groups(posterior, joints):
        against = f", if these fall: {_listed(falling)}" if falling else ""
        yield f"The motion hardly changes when these rise together: {_listed(rising)}{against}."


def _listed(labels: Labels) -> str:
    phrases = []
    for name in dict.fromkeys(name for name, _ in labels):
        joints = [joint for other, joint in labels if other == name and joint]
        where = "most joints" if len(joints) > REPORT.listed_joints else ", ".join(joints)
        phrases.append(name.replace("_", " ") + (f" ({where})" if joints else ""))
    return ", ".join(phrases)
