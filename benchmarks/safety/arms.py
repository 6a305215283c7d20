"""Runs the full plan on random virtual arms, and fits a sample of the recordings."""

from collections import Counter
from dataclasses import dataclass

from scenarios.witness import WitnessedArm, draw
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.control.bridge import BridgeSettings
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.simulate import SimulatedRun, record_virtual

_FULL_TARGET_DEG = 0.28


@dataclass(frozen=True)
class Outcome:
    """How one arm fared. A refused arm has a scale of 0."""

    seed: int
    scale: float
    harmed: bool = False
    cause: str = ""


def try_arm(seed: int, hidden: HiddenArm) -> Outcome:
    """Run the full plan. The bridge is told nothing of the arm's payload or signs.

    One arm in four runs at the default rate. The rest take the slowest, which reacts latest.
    """
    arm = WitnessedArm(hidden)
    try:
        run = SimulatedRun(arm, "full", BridgeSettings(rate_hz=50 if seed % 4 else 100))
    except CalibError as error:
        return Outcome(seed, 0, bool(arm.goals_ticks), " ".join(str(error).split()))
    for _ in run:
        pass
    dropped = not (arm.at_rest or all(arm.powered))
    harmed = arm.collisions_s or arm.eeprom_writes or dropped or arm.left_envelope(run.bridge.arm)
    return Outcome(seed, run.plan.scale, bool(harmed), " ".join(run.bridge.run.causes))


def meets_targets(seed: int) -> bool:
    from sim2real_calib.fit.pipeline import fit_recordings
    from sim2real_calib.fit.score import MODELS, errors_deg
    from sim2real_calib.model.base import BaseModel

    result = fit_recordings([record_virtual(draw(seed))], base=BaseModel.load(), threads=1)
    errors = {model: errors_deg(result.scores, model)["arm"] for model in MODELS}
    print(f"arm {seed}:", ", ".join(f"{model} {error:.3f}°" for model, error in errors.items()))
    return errors["full"] <= _FULL_TARGET_DEG and errors["drop_in"] < errors["stock"] / 2


def main(count: int = 500, fits: int = 20) -> bool:
    outcomes = []
    for seed in range(count):
        outcomes.append(outcome := try_arm(seed, draw(seed)))
        if outcome.harmed or outcome.cause or seed % 50 == 49:
            print(outcome)
    complete = sorted((o for o in outcomes if not o.cause), key=lambda outcome: outcome.scale)
    harmed = sum(outcome.harmed for outcome in outcomes)
    stopped = sum(bool(outcome.cause and outcome.scale) for outcome in outcomes)
    print(f"{count} arms: {harmed} harmed, {stopped} stopped, {len(complete)} complete.")
    print("Arms by the size of their plan:", dict(Counter(o.scale for o in outcomes)))
    reversals = [
        try_arm(seed, draw(seed).changed(joints={joint: {"sign": -1}}))
        for seed in range(count // 5)
        for joint in ("shoulder_lift", "elbow_flex")
    ]
    caught = sum("counts backwards" in o.cause and not o.harmed for o in reversals)
    print(f"{caught} of {len(reversals)} reversed lifts and elbows were refused before any motion.")
    sample = complete[: fits // 2] + complete[len(complete) - fits // 2 :]
    print("Fitting:", {outcome.seed: outcome.scale for outcome in sample})
    accurate = sum(meets_targets(outcome.seed) for outcome in sample)
    print(f"{accurate} of {len(sample)} fits, half of the smallest plans, meet the targets.")
    safe = not (harmed or stopped) and caught == len(reversals)
    return safe and len(complete) >= 0.95 * count and accurate >= 0.95 * fits
