"""Renders report.html, one page that needs nothing but a browser."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.export.manifest import Document
from sim2real_calib.export.summary import MODEL_TITLES, describe_limit, findings
from sim2real_calib.fit.score import Replay

_MAX_TRACES = 8
_SHOWN_UNITS = {"rad": ("°", math.degrees(1)), "s": ("ms", 1000), "kg": ("g", 1000), "1": ("", 1)}


def render_report(manifest: Document, replays: Sequence[Replay]) -> str:
    """Return the page. Its script draws the traces, which are embedded as JSON."""
    loader = FileSystemLoader(Path(__file__).with_name("page"))
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shown = replays[:: math.ceil(len(replays) / _MAX_TRACES)]
    return pages.get_template("report.html").render(
        manifest,
        findings=list(findings(manifest)),
        titles=MODEL_TITLES,
        traces=[_trace(manifest, replay) for replay in shown],
        unit=lambda entry: _SHOWN_UNITS.get(entry["unit"], (entry["unit"],))[0],
        number=lambda entry, key: f"{entry[key] * _SHOWN_UNITS.get(entry['unit'], ('', 1))[1]:.3g}",
        describe_limit=describe_limit,
        odds=_odds,
    )


def _odds(log_odds: float) -> str:
    if log_odds > math.log(1000):
        return "odds over 1000 to 1"
    return f"odds {math.exp(log_odds):.3g} to 1" if log_odds else "no evidence"


def _trace(manifest: Document, replay: Replay) -> Document:
    window, motion = replay.window, replay.window.motion
    rows = motion.time_s >= window.start_s
    angles_rad = {
        "commanded": motion.commands_at(motion.time_s),
        "measured": motion.readings,
        **replay.predicted_rad,
    }
    name = Path(manifest["logs"][window.log]["name"]).name
    return {
        "title": f"{name}, {window.start_s:.0f}–{window.end_s:.0f} s",
        "time_s": motion.time_s[rows].round(3).tolist(),
        "joints": {
            joint: {key: _degrees(angles[rows, index]) for key, angles in angles_rad.items()}
            for index, joint in enumerate(JOINTS)
            if not np.isnan(motion.readings[:, index]).all()
        },
    }


def _degrees(angles_rad: Floats) -> list[float | None]:
    return [None if math.isnan(x) else x for x in np.degrees(angles_rad).round(2).tolist()]
