"""What a calibration says, in a few lines. The terminal and the report share them."""

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.windows import MAX_FIT_S
from sim2real_calib.model.calibration import MJCF_NAME, REPORT_NAME, read_manifest
from sim2real_calib.results.report import Document, bullets, residual_findings, short_name

MUCH_LEFT_OUT = 0.15
MODEL_TITLES = {"stock": "Stock model", "drop_in": "Drop-in MJCF", "full": "Full model"}
_NO_PROFILE_RAD_S2 = 300
_POOR_DEG = 1.0
_LONG_DELAY_S = 0.05


def summarise(folder: Path) -> str:
    """Return the errors before and after, what to know about them, and where the files are."""
    manifest = read_manifest(folder)
    held_out = manifest["held_out"]
    lines = [f"RMS error on {held_out['duration_s']:.0f} s of motion that was not fitted:"]
    for model, errors in held_out["error_deg"].items():
        gripper = f"  (gripper {errors['gripper']:.2f}°)" if "gripper" in errors else ""
        tip = f"{held_out['tool_tip_mm'][model]:5.1f} mm at the tool tip"
        lines.append(f"  {MODEL_TITLES[model]:13} {errors['arm']:5.2f}° {tip}{gripper}")
    if repeatability := manifest["repeatability_deg"]:
        lines.append(f"  {'Repeatability':13} {repeatability['arm']:5.2f}°")
    lines += bullets(findings(manifest))
    lines.append(textwrap.fill(f"Next: {next_step(manifest)}", 96))
    return "\n".join([*lines, f"Model:  {folder / MJCF_NAME}", f"Report: {folder / REPORT_NAME}"])


def findings(manifest: Document) -> Iterator[str]:
    """Yield what a user should know before trusting the model, the gravest first."""
    yield from _accuracy(manifest)
    yield from _frame(manifest["joints"])
    yield from residual_findings(manifest)
    yield from _logs(manifest["logs"], manifest["parameters"]["acceleration"]["value"])


def next_step(manifest: Document) -> str:
    """Return the one thing most worth doing with this calibration."""
    causes = [each["cause"] for each in manifest["remaining_error"].values()]
    if manifest["held_out"]["error_deg"]["full"]["arm"] > _POOR_DEG:
        return "Do not train on this model. Find the cause in the report, and record again."
    if causes.count("experiment") > len(causes) / 2:
        return "Record richer motion with `record --refine`, and add it with `fit --prior`."
    if not all(
        joint["parameters"]["offset"]["identified"] for joint in manifest["joints"].values()
    ):
        return "Train on so101.xml. If the gripper's place in the world matters, first run `align`."
    return "Train on so101.xml, and run `check` on new logs from time to time."


def _accuracy(manifest: Document) -> Iterator[str]:
    full, drop_in = (manifest["held_out"]["error_deg"][model] for model in ("full", "drop_in"))
    if poor := [joint for joint in JOINTS[:-1] if full.get(joint, 0) > _POOR_DEG]:
        yield (
            f"The model explains {', '.join(poor)} poorly. Look at the report's traces for "
            "contacts, a loose part, or commands that are not the ones that were sent."
        )
    elif drop_in["arm"] > _POOR_DEG:
        yield "Plain MJCF cannot follow this arm well. Train with the full model if you can."
    delay_s = max(joint["drop_in"]["delay"]["value"] for joint in manifest["joints"].values())
    if delay_s > _LONG_DELAY_S:
        yield (
            f"The drop-in's delay is {1000 * delay_s:.0f} ms, so begin each episode with "
            "`start_at_rest`."
        )


def _frame(joints: Document) -> Iterator[str]:
    if flipped := [name for name, joint in joints.items() if joint["sign"] < 0]:
        yield f"Reversed against the model: {', '.join(flipped)}."
    offsets, scales, biases = (
        {name: joint["parameters"][key] for name, joint in joints.items()}
        for key in ("offset", "goal_scale", "goal_bias")
    )
    if maps := [
        f"{name} ×{scale['value']:.3f} {math.degrees(biases[name]['value']):+.1f}°"
        for name, scale in scales.items()
        if scale["identified"]
        and not (
            scale["low"] < 1 < scale["high"] and biases[name]["low"] < 0 < biases[name]["high"]
        )
    ]:
        yield (
            "The arm moves as if its commands had another scale or zero than its positions "
            f"({', '.join(maps)}), and the model copies that. A driver's unit conversion can do "
            "it. If yours cannot, these logs mislead the fit, and its offsets are doubtful."
        )
    if known := [f"{name} {_degrees(o)}" for name, o in offsets.items() if o["identified"]]:
        yield f"Offsets: {', '.join(known)}."
    if unknown := [name for name, offset in offsets.items() if not offset["identified"]]:
        yield (
            f"The motion does not show the offset of {', '.join(unknown)}, so LeRobot's zero is "
            "kept unless you assumed another. `align` settles that."
        )


def _logs(logs: list[Document], acceleration_rad_s2: float) -> Iterator[str]:
    if others := [
        f"{short_name(log['name'])} ({describe_limit(limit)})"
        for log in logs
        if (limit := log["other_acceleration_rad_s2"])
    ]:
        yield (
            "The servos' acceleration limit differs between the logs. The model's is "
            f"{describe_limit(acceleration_rad_s2)}; these were fitted with their own: "
            f"{_some(others)}."
        )
    usable_s, fitted_s = (sum(log[key] for log in logs) for key in ("usable_s", "fitted_s"))
    if left_out := [stretch for log in logs for stretch in log["left_out"]]:
        kinds = ", ".join(sorted({stretch["kind"] for stretch in left_out}))
        total_s = sum(stretch["end_s"] - stretch["start_s"] for stretch in left_out)
        touched_s = sum(
            stretch["end_s"] - stretch["start_s"]
            for stretch in left_out
            if stretch["kind"] != "dropped samples"
        )
        doubt = ""
        if touched_s > MUCH_LEFT_OUT * usable_s:
            doubt = " If the arm touched nothing then, the model is wrong there."
        yield f"Neither fitted nor scored: {total_s:.1f} s ({kinds}), listed in the report.{doubt}"
    if fitted_s >= MAX_FIT_S:
        yield f"Fitted the most informative {fitted_s / 60:.0f} of {usable_s / 60:.0f} minutes."
    for log in logs:
        yield from (f"{short_name(log['name'])}: {note}" for note in log["notes"])


def describe_limit(acceleration_rad_s2: float) -> str:
    off = acceleration_rad_s2 > _NO_PROFILE_RAD_S2
    return "none" if off else f"{acceleration_rad_s2:.3g} rad/s²"


def _degrees(entry: Document) -> str:
    reach_deg = math.degrees(entry["high"] - entry["low"]) / 2
    return f"{math.degrees(entry['value']):+.1f}° ± {reach_deg:.1f}°"


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
