"""The content of calibration.json. docs/formats.md describes it."""

from collections.abc import Sequence

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.export.quality import describe_quality
from sim2real_calib.export.report import Document, describe_residual, significant, versions
from sim2real_calib.export.result import Result
from sim2real_calib.fit.sloppy import correlations, sloppy_directions
from sim2real_calib.fit.windows import Window, duration_s
from sim2real_calib.logs.digest import digest
from sim2real_calib.model.assumptions import describe_assumptions
from sim2real_calib.model.calibration import FORMAT
from sim2real_calib.model.parameters import Parameter
from sim2real_calib.model.priors import FULL, drop_in_priors

_FLAGS = ("identified", "at_prior", "at_bound")


def build_manifest(result: Result) -> Document:
    assumptions = describe_assumptions(result.known.assumptions)
    return {
        "format": FORMAT,
        "joints": {joint: _joint(result, index) for index, joint in enumerate(JOINTS)},
        "parameters": {p.name: _entry(result, p, 0) for p in FULL if p.own_spread is None},
        "correlations": correlations(result.fit.posterior),
        "sloppy_directions": list(sloppy_directions(result.fit.posterior)),
        **describe_quality(result),
        "residual": describe_residual(result.learned, JOINTS),
        "logs": [_log(result, index) for index in range(len(result.recordings))],
        "base_model": result.known.base.name,
        "assumed": list(assumptions),
        "assumptions": assumptions,
        "seed": result.seed,
        "versions": versions("numba"),
    }


def _entry(result: Result, parameter: Parameter, index: int) -> Document:
    value = result.fit.calibration.values[parameter.name][index]
    interval = result.fit.intervals[parameter.name]
    return {
        "value": significant(value),
        "low": significant(min(interval.low[index], value)),
        "high": significant(max(interval.high[index], value)),
        "unit": parameter.unit,
        **{flag: bool(getattr(interval, flag)[index]) for flag in _FLAGS},
    }


def _joint(result: Result, index: int) -> Document:
    fit = result.fit
    entries = {p.name: _entry(result, p, index) for p in FULL if p.own_spread is not None}
    return {
        "sign": int(fit.signs.values[index]),
        "sign_identified": fit.signs.identified[index],
        "sign_log_odds": round(fit.signs.log_odds[index], 1),
        "offset": entries["offset"]["value"],
        "leftover": {name: significant(each[index]) for name, each in vars(fit.leftover).items()},
        "parameters": entries,
        "drop_in": {
            p.name: {"value": significant(fit.drop_in[p.name][index]), "unit": p.unit}
            for p in drop_in_priors(fit.calibration.values)
            if p.free
        },
    }


def _log(result: Result, index: int) -> Document:
    recording = result.recordings[index]
    used = [window for window in result.windows if window.log == index]
    return {
        "name": recording.name,
        "samples_sha256": digest(recording),
        "supply_v": recording.supply_v,
        "registers": recording.registers,
        "usable_s": _seconds([window for window in result.all_windows if window.log == index]),
        "fitted_s": _seconds([window for window in used if not window.held_out]),
        "scored_s": round(sum(r.counted_s for r in result.replays if r.window.log == index), 1),
        "other_acceleration_rad_s2": result.fit.accelerations.get(index),
        "left_out": [
            {
                "start_s": round(exclusion.start_s, 2),
                "end_s": round(exclusion.end_s, 2),
                "kind": exclusion.kind,
                "joint": exclusion.joint,
                "peak_deg": round(np.degrees(exclusion.peak_rad), 1),
            }
            for exclusion in result.fit.exclusions
            if exclusion.log == index
        ],
        "notes": list(recording.notes),
    }


def _seconds(windows: Sequence[Window]) -> float:
    return round(duration_s(windows), 1)
