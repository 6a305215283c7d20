"""Held-out error, ours beside mujoco.sysid's, on real and virtual arms."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.data import (
    Row,
    arm_rms,
    full_errors_deg,
    gripper_rms,
    mjcf_errors_deg,
    real_logs,
)
from benchmarks.peer import PeerResult, fit_peer
from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arrays import Floats
from sim2real_calib.calibrate import calibrate
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.logs.csv_log import write_csv
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording, arm_motion
from sim2real_calib.logs.windows import WINDOWS

_SEEDS = 6
VIRTUAL_SEEDS = range(1000, 1020)


def compare(
    fitted: Sequence[Path], scored: Sequence[Path], work: Path, soft: bool = True
) -> tuple[dict[str, Floats], dict[str, PeerResult]]:
    """Return each model's errors by sample and joint, and the peer's fits."""
    calibrate(fitted, work / "ours")
    recordings = [read_log(path) for path in fitted]
    peers = {
        name: fit_peer(recordings, work / name, sticky=name == "sticky")
        for name in (("sysid", "sticky") if soft else ("sticky",))
    }
    errors = {name: mjcf_errors_deg(work / name, scored) for name in peers}
    errors["stock"] = mjcf_errors_deg(MJCF_PATH.parent, scored)
    return errors | _ours(work / "ours", scored), peers


def arm_a(work: Path) -> tuple[list[Row], dict[str, PeerResult]]:
    fitted, scored = real_logs("arm_a/fit"), real_logs("arm_a/check")
    errors, peers = compare(fitted, scored, work)
    for seed in range(1, _SEEDS):
        calibrate(fitted, work / f"seed{seed}", seed=seed)
    seeded = [_ours(folder, scored) for folder in (work / "ours", *work.glob("seed*"))]
    calibrate(fitted + real_logs("arm_a/touching"), work / "touching")
    logs = json.loads((work / "touching/calibration.json").read_bytes())["logs"]
    contacts = sum(len(log["left_out"]) for log in logs)
    return [
        _row("arm_a", errors),
        (
            "arm_a, seeds 0 to 5, °",
            {name: _span([each[name] for each in seeded]) for name in seeded[0]},
        ),
        ("arm_a, gripper, °", {name: f"{gripper_rms(each):.2f}" for name, each in errors.items()}),
        _row(f"arm_a, with touching ({contacts} contacts)", _ours(work / "touching", scored)),
    ], peers


def arm_b(work: Path) -> Iterator[Row]:
    logs, folds = real_logs("arm_b"), []
    for scored in logs:
        folds.append(
            compare([log for log in logs if log != scored], [scored], work / scored.stem)[0]
        )
        yield _row(f"arm_b, {scored.stem} held out", folds[-1])
    yield _row("arm_b, all three", _pooled(folds))


def virtual_arms(work: Path) -> Iterator[Row]:
    arms = []
    for seed in VIRTUAL_SEEDS:
        folder = work / str(seed)
        folder.mkdir(parents=True)
        recording = record_virtual(HiddenArm.from_seed(seed), folder / "bag")
        _write_held_out(recording, folder / "held_out.csv")
        arms.append(compare([folder / "bag"], [folder / "held_out.csv"], folder, soft=False)[0])
    yield _row(f"{len(arms)} virtual arms", _pooled(arms))
    yield (
        "Virtual arms, worst ratio to sticky",
        {
            name: f"{max(arm_rms(arm[name]) / arm_rms(arm['sticky']) for arm in arms):.2f}"
            for name in ("drop-in", "full")
        },
    )


def _ours(folder: Path, scored: Sequence[Path]) -> dict[str, Floats]:
    return {"drop-in": mjcf_errors_deg(folder, scored), "full": full_errors_deg(folder, scored)}


def _write_held_out(recording: Recording, path: Path) -> None:
    held_out = [segment for segment in recording.segments if segment.role == "held_out"]
    motion = arm_motion(recording).between(
        held_out[0].start_s - WINDOWS.lead_in_s, held_out[-1].end_s
    )
    columns = {"cmd": motion.commands_at(motion.time_s), "pos": motion.readings}
    named = {f"{j}_{kind}": x[:, i] for i, j in enumerate(JOINTS) for kind, x in columns.items()}
    write_csv(path, motion.time_s, named)


def _pooled(runs: Sequence[dict[str, Floats]]) -> dict[str, Floats]:
    return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}


def _row(title: str, errors: dict[str, Floats]) -> Row:
    return f"{title}, °", {name: f"{arm_rms(each):.3f}" for name, each in errors.items()}


def _span(errors_deg: Sequence[Floats]) -> str:
    scores_deg = [*map(arm_rms, errors_deg)]
    return f"{min(scores_deg):.3f} to {max(scores_deg):.3f}"
