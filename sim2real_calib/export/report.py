"""Renders report.html, one page that needs nothing but a browser."""

import math
from pathlib import Path

import mujoco
import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.export.manifest import Document
from sim2real_calib.export.result import Result
from sim2real_calib.export.summary import MODEL_TITLES, describe_limit, findings, next_step
from sim2real_calib.fit.analysis import spectra
from sim2real_calib.fit.replays import Replay

_MAX_TRACES = 8
_MAX_POINTS = 1100
_SHOWN_UNITS = {"rad": ("°", math.degrees(1)), "s": ("ms", 1000), "kg": ("g", 1000), "1": ("", 1)}


def render_report(name: str, manifest: Document, result: Result) -> str:
    """Return the page for the arm ``name``. Its script draws the plots from embedded JSON."""
    loader = FileSystemLoader(Path(__file__).with_name("page"))
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shown = result.replays[:: math.ceil(len(result.replays) / _MAX_TRACES)]
    return pages.get_template("report.html").render(
        manifest,
        arm_name=name,
        findings=list(findings(manifest)),
        next_step=next_step(manifest),
        titles=MODEL_TITLES,
        stock=_stock_values(result.known.base.model),
        plots={
            "traces": [_trace(manifest, replay) for replay in shown],
            "spectra": _spectra(result),
        },
        unit=lambda entry: _SHOWN_UNITS.get(entry["unit"], (entry["unit"],))[0],
        number=_number,
        describe_limit=describe_limit,
        odds=_odds,
    )


def _number(value: float, unit: str) -> str:
    return f"{value * _SHOWN_UNITS.get(unit, ('', 1))[1]:.3g}"


def _stock_values(model: mujoco.MjModel) -> dict[str, float]:
    """Return the base model's counterparts of the servo parameters, as the median of its joints."""
    columns = {
        "delay": model.actuator_delay,
        "stiffness": -model.actuator_biasprm[:, 1],
        "damping": model.dof_damping - model.actuator_biasprm[:, 2],
        "friction": model.dof_frictionloss,
        "armature": model.dof_armature,
        "torque_limit": model.actuator_forcerange[:, 1],
    }
    return {name: float(np.median(column)) for name, column in columns.items()}


def _spectra(result: Result) -> Document:
    """Use the logs with the published acceleration limit, since the drop-in knows no other."""
    fit = result.fit
    replays = [each for each in fit.replays if each.window.log not in fit.accelerations]
    frequencies_hz, errors, responses = spectra(replays)
    panels = {
        "gain": {key: np.abs(response) for key, response in responses.items()},
        "phase, °": {
            key: 90 - np.degrees(-np.angle(each * -1j) % math.tau)
            for key, each in responses.items()
        },
        "error, °/√Hz": {key: np.degrees(error) for key, error in errors.items()},
    }
    return {
        "frequencies_hz": frequencies_hz.tolist(),
        "joints": {
            joint: {
                panel: {key: _rounded(values[:, index], 3) for key, values in lines.items()}
                for panel, lines in panels.items()
            }
            for index, joint in enumerate(JOINTS)
            if errors and errors["full"][:, index].any()
        },
    }


def _odds(log_odds: float) -> str:
    if log_odds > math.log(1000):
        return "odds over 1000 to 1"
    return f"odds {math.exp(log_odds):.3g} to 1" if log_odds else "no evidence"


def _trace(manifest: Document, replay: Replay) -> Document:
    window, motion = replay.window, replay.window.motion
    rows = np.flatnonzero(motion.time_s >= window.start_s)
    rows = rows[:: math.ceil(len(rows) / _MAX_POINTS)]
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
            joint: {
                key: _rounded(np.degrees(angles[rows, index]), 2)
                for key, angles in angles_rad.items()
            }
            for index, joint in enumerate(JOINTS)
            if not np.isnan(motion.readings[:, index]).all()
        },
    }


def _rounded(values: Floats, digits: int) -> list[float | None]:
    return [None if math.isnan(x) else x for x in values.round(digits).tolist()]
