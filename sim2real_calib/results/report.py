"""The parts of calibration.json and report.html that are the same for every model."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.model.residual import Learned

type Document = dict[str, Any]

_MAX_TRACES = 8
_MAX_POINTS = 1100
_PAGES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("page")),
    autoescape=True,
    undefined=StrictUndefined,
)
_PAGES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(page: str, context: Document) -> str:
    """Fill a page that extends report.html. Its script draws the plots from embedded JSON."""
    return _PAGES.get_template(page).render(context)


def some_traces[T](traces: Sequence[T]) -> Sequence[T]:
    return traces[:: math.ceil(len(traces) / _MAX_TRACES)]


def some_rows(time_s: Floats, start_s: float) -> Ints:
    rows = np.flatnonzero(time_s >= start_s)
    return rows[:: math.ceil(len(rows) / _MAX_POINTS)]


def panel(title: str, across: Floats, lines: Mapping[str, Floats], digits: int) -> Document:
    rounded = {key: plotted(values, digits) for key, values in lines.items()}
    return {"title": title, "across": across.tolist(), "lines": rounded}


def plotted(values: Floats, digits: int) -> list[float | None]:
    return [None if math.isnan(x) else x for x in values.round(digits).tolist()]


def short_name(log: str) -> str:
    """Return a log's file name, with its folder if it is one of the many called "bag"."""
    path = Path(log)
    return f"{path.parent.name}/bag".lstrip("/") if path.name == "bag" else path.name or log


def significant(value: float) -> float:
    return float(f"{value:.6g}") if abs(value) > 1e-12 else 0.0


def versions(*packages: str) -> dict[str, str]:
    return {name: version(name) for name in ("sim2real_calib", "mujoco", *packages, "numpy")}


def describe_residual(learned: Learned | None, channels: Sequence[str]) -> Document | None:
    if learned is None:
        return None
    return {
        name: {
            "kept": bool(kept),
            "rms_before": significant(before),
            "rms_after": significant(after),
        }
        for name, kept, before, after in zip(
            channels, learned.kept, learned.rms_before, learned.rms_after, strict=True
        )
        if np.isfinite(before)
    }


def residual_findings(manifest: Document) -> list[str]:
    if (channels := manifest.get("residual")) is None:
        return []
    gains = ", ".join(
        f"{name} by {1 - each['rms_after'] / each['rms_before']:.0%}"
        for name, each in channels.items()
        if each["kept"]
    )
    if not gains:
        return [
            "The learned residual does not clearly lower the held-out error, so it was dropped."
        ]
    return [f"The learned residual lowers the held-out error of {gains}. `replay` applies it."]


def bullets(findings: Iterable[str]) -> list[str]:
    return [textwrap.fill(f"- {text}", 96, subsequent_indent="  ") for text in findings]
