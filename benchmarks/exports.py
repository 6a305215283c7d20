"""Scores the exports of arm_a/fit on arm_a/check, in other environments too.

python -m benchmarks.exports --mujoco OLD_VENV/bin/python --mjx MJX_VENV/bin/python
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mujoco
import numpy as np

from benchmarks.data import SHARED, arm_rms, mjcf_errors_deg, real_logs
from sim2real_calib.arrays import Floats
from sim2real_calib.calibrate import calibrate
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.export.mixture import judge_band, predict_members
from sim2real_calib.export.position_actuator import Source, fit_filtered
from sim2real_calib.export.write import export
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import arm_motion
from sim2real_calib.logs.windows import WINDOWS, Window
from sim2real_calib.manifest import MANIFEST_NAME
from sim2real_calib.randomisation import Randomisation, band

_MEMBERS = 199
_BISECTIONS = 7
_ROOT = Path(__file__).resolve().parents[1]
_SCALED = ("stiffness", "speed_gain", "torque_limit", "goal_lag", "damping", "friction", "armature")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mujoco", metavar="PYTHON", help="an interpreter with an older MuJoCo")
    parser.add_argument("--mjx", metavar="PYTHON", help="one with mujoco-mjx")
    arguments, logs = parser.parse_args(), real_logs("arm_a/check")
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder, out = Path(name), Path(name) / "randomisation"
        calibrate(real_logs("arm_a/fit"), folder)
        print(json.dumps(export(folder, "randomisation", out)["held_out"]))
        shutil.copy(folder / MANIFEST_NAME, out)  # score.py takes signs and offsets from it.
        for title, scored in (("Drop-in", folder), ("Portable", out)):
            error_deg = arm_rms(mjcf_errors_deg(scored, logs))
            print(f"{title}, MuJoCo {mujoco.__version__}: {error_deg:.3f} deg RMS", flush=True)
        scripts = (SHARED / "score.py", _ROOT / "benchmarks" / "exports_mjx.py")
        for python, script in zip((arguments.mujoco, arguments.mjx), scripts, strict=True):
            if python:
                print(f"Portable, {python}:", flush=True)
                paths = {"PYTHONPATH": f"{SHARED}{os.pathsep}{_ROOT}"}
                subprocess.run(
                    [python, "-P", script, out, *logs], env=os.environ | paths, check=True
                )
        compare_bands(Source.load(folder, pool), Randomisation.load(out), logs)


def compare_bands(source: Source, arms: Randomisation, logs: Sequence[Path]) -> None:
    """Print the mixture's band, and those of independent ranges at its coverage, by surrogate."""
    calibration, random = source.calibration, np.random.default_rng(0)
    motions = [arm_motion(read_log(log)).mapped(calibration.frames.arm_to_model) for log in logs]
    windows = [
        Window(calibration.robot, -1, motion, motion.time_s[0] + WINDOWS.lead_in_s, True)
        for motion in motions
    ]
    problem = source.problem.linearised(windows, source.full).least_squares(windows, "drop_in")
    readings_rad = np.concatenate([target.readings for target in problem.targets])
    nominal = fit_filtered(source, arms.model.opt.timestep).values

    def judge(values: Values) -> Floats:
        judged = judge_band(predict_members(problem, nominal | values), readings_rad)
        return np.asarray(
            np.nanmean(judged[..., source.robot.is_arm], axis=(1, 2)) * (1, 180 / np.pi)
        )

    coverage, width_deg = judge(arms.mixture.sample(random, _MEMBERS))
    print(f"Mixture: covers {coverage:.1%}, {width_deg:.2f} deg wide")
    errors_rad = np.abs(np.concatenate(problem.residuals(nominal))[:, source.robot.is_arm])
    print(f"A constant band: {np.degrees(2 * np.nanquantile(errors_rad, coverage)):.2f} deg wide")
    ranges = {name: band(rows) for name, rows in arms.mixture.sample(random, 20_000).items()}
    shares = {name: random.uniform(-0.5, 0.5, (_MEMBERS, x.shape[1])) for name, x in ranges.items()}

    def own_ranges(scale: float) -> Values:
        draws = {
            name: (low + high) / 2 + scale * (high - low) * shares[name]
            for name, (low, high) in ranges.items()
        }
        return draws | {name: draws[name].clip(min=1e-5) for name in _SCALED}

    def percentages(scale: float) -> Values:
        return {name: nominal[name] * (1 + scale * shares[name]) for name in _SCALED}

    rivals: dict[str, Callable[[float], Values]] = {
        "Its own plain ranges": own_ranges,
        "One percentage about the fit": percentages,
    }
    for title, draw in rivals.items():
        scale = 1.0
        for step in range(1, _BISECTIONS):
            scale += (1 if judge(draw(scale))[0] < coverage else -1) / 2**step
        theirs, their_width_deg = judge(draw(scale))
        print(f"{title}, × {scale:.2f}: covers {theirs:.1%}, {their_width_deg:.2f} deg wide")


if __name__ == "__main__":
    main()
