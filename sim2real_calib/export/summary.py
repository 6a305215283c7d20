"""What a calibration says, in a few lines. The terminal and the report share them."""

import json
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path

from sim2real_calib.export.manifest import Document
from sim2real_calib.model.calibration import MANIFEST_NAME, MJCF_NAME, REPORT_NAME

MODEL_TITLES = {"stock": "Stock model", "drop_in": "Drop-in MJCF", "full": "Full model"}
_NO_PROFILE_RAD_S2 = 300
_POOR_DEG = 1.0


def summarise(folder: Path) -> str:
    """Return the errors before and after, what to know about them, and where the files are."""
    manifest = json.loads((folder / MANIFEST_NAME).read_bytes())
    held_out = manifest["held_out"]
    lines = [f"RMS error on {held_out['duration_s']:.0f} s of motion that was not fitted:"]
    for model, errors in held_out["error_deg"].items():
        gripper = f"  (gripper {errors['gripper']:.2f}°)" if "gripper" in errors else ""
        lines.append(f"  {MODEL_TITLES[model]:13} {errors['arm']:5.2f}°{gripper}")
    lines += [textwrap.fill(f"- {text}", 96, subsequent_indent="  ") for text in findings(manifest)]
    return "\n".join([*lines, f"Model:  {folder / MJCF_NAME}", f"Report: {folder / REPORT_NAME}"])


def findings(manifest: Document) -> Iterator[str]:
    """Yield what a user should know before trusting the model, the gravest first."""
    joints, logs = manifest["joints"], manifest["logs"]
    errors = manifest["held_out"]["error_deg"]["full"]
    if poor := [
        joint for joint in joints if errors.get(joint, 0) > _POOR_DEG * (1 + (joint == "gripper"))
    ]:
        yield (
            f"The model explains {', '.join(poor)} poorly. Look at the report's traces for "
            "contacts, a loose part, or commands that are not the ones that were sent."
        )
    if flipped := [name for name, joint in joints.items() if joint["sign"] < 0]:
        yield f"Reversed against the model: {', '.join(flipped)}."
    scales = {name: joint["parameters"]["goal_scale"] for name, joint in joints.items()}
    if any(scale["low"] < scale["high"] for scale in scales.values()):
        factors = [f"{name} ×{s['value']:.3f}" for name, s in scales.items() if s["identified"]]
        yield (
            "The logged commands have another scale or zero than the positions "
            f"({', '.join(factors)}). The model copies that; check the driver's unit conversion."
        )
    offsets = {name: joint["parameters"]["offset"] for name, joint in joints.items()}
    if known := [f"{name} {_degrees(o)}" for name, o in offsets.items() if o["identified"]]:
        yield f"Offsets: {', '.join(known)}."
    unknown = [name for name, offset in offsets.items() if not offset["identified"]]
    yield f"This motion does not determine the offset of {', '.join(unknown)}."
    published = describe_limit(manifest["parameters"]["acceleration"]["value"])
    if others := [
        f"{Path(log['name']).name} ({describe_limit(limit)})"
        for log in logs
        if (limit := log["other_acceleration_rad_s2"])
    ]:
        yield (
            f"The servos' acceleration limit differs between the logs. The model's is {published}; "
            f"these were fitted with their own: {_some(others)}."
        )
    if left_out := [stretch for log in logs for stretch in log["left_out"]]:
        kinds = ", ".join(sorted({stretch["kind"] for stretch in left_out}))
        total_s = sum(stretch["end_s"] - stretch["start_s"] for stretch in left_out)
        yield f"Left out: {total_s:.1f} s in all ({kinds}). The report lists each stretch."
    usable_s, fitted_s = (
        sum(log[key] for log in logs if log["fitted_s"]) for key in ("usable_s", "fitted_s")
    )
    if fitted_s > 600 and usable_s > 1.3 * fitted_s:
        yield f"Fitted the most informative {fitted_s / 60:.0f} of {usable_s / 60:.0f} minutes."
    for log in logs:
        yield from (f"{Path(log['name']).name}: {note}" for note in log["notes"])


def describe_limit(acceleration_rad_s2: float) -> str:
    off = acceleration_rad_s2 > _NO_PROFILE_RAD_S2
    return "none" if off else f"{acceleration_rad_s2:.3g} rad/s²"


def _degrees(entry: Document) -> str:
    reach_deg = math.degrees(entry["high"] - entry["low"]) / 2
    return f"{math.degrees(entry['value']):+.1f}° ± {reach_deg:.1f}°"


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
