"""The whole `fit` command, on logs with the damage that ordinary use does to them."""

import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.cli.main import main
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.results.folder import StoredFit

COLUMNS = ["time", *(f"{joint}_{kind}" for kind in ("cmd", "pos") for joint in JOINTS)]


def gaps(table, rng):
    for start_s in rng.uniform(table[0, 0], table[-1, 0], 3):
        table = table[(table[:, 0] < start_s) | (table[:, 0] > start_s + rng.uniform(0.15, 2))]
    return table


def jitter(table, rng):
    table[:, 0] = np.sort(table[:, 0] + rng.normal(0, 0.003, len(table)))
    return table


def repeated_stamps(table, rng):
    rows = rng.choice(len(table) - 1, 30)
    table[rows + 1, 0] = table[rows, 0]
    table[:, 0].sort()
    return table


def missed_readings(table, rng):
    table[:, 7:][rng.random((len(table), 6)) < 0.03] = np.nan
    return table


def silent_joint(table, rng):
    """One servo stops answering, for a while or for good."""
    first = rng.integers(50, len(table))
    table[first : first + rng.integers(100, len(table)), rng.integers(7, 13)] = np.nan
    return table


def stuck_joint(table, rng):
    column = rng.integers(7, 13)
    table[:, column] = np.nanmedian(table[:, column])
    return table


def no_gripper(table, _):
    table[:, [6, 12]] = np.nan
    return table


DAMAGES = (missed_readings, stuck_joint, silent_joint, no_gripper, jitter, repeated_stamps, gaps)


def fit(motion, folder, damages, rng, *options):
    """Fit 20 s of the motion after these damages, and return the exit status."""
    start_s = motion.time_s[0] + rng.uniform(0, motion.duration_s - 20)
    part = motion.between(start_s, start_s + 20)
    table = np.column_stack([part.time_s, part.commands_at(part.time_s), part.readings])
    for damage in damages:
        table = damage(table, rng)
    kept = ~np.isnan(table).all(axis=0)
    header = ",".join(np.array(COLUMNS)[kept])
    np.savetxt(folder / "log.csv", table[:, kept], "%.6f", ",", header=header, comments="")
    return main(["fit", str(folder / "log.csv"), "--out", str(folder / "out"), *options])


def test_gaps_give_a_fit_with_a_note(virtual_motion, tmp_path, capsys):
    assert fit(virtual_motion, tmp_path, [gaps], np.random.default_rng(0)) == 0
    assert "(dropped samples), listed in the report." in " ".join(capsys.readouterr().out.split())
    assert "<td>dropped samples</td>" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_log_gives_a_whole_calibration(virtual_motion, tmp_path, seed):
    rng = np.random.default_rng(seed)
    damages = [damage for damage in DAMAGES if seed == 0 or rng.random() < 0.5]
    assert fit(virtual_motion, tmp_path, damages, rng, "--residual") == 0
    manifest = load_servo_manifest(tmp_path / "out")
    errors_deg = manifest.held_out.error_deg
    assert errors_deg["full"]["arm"] < errors_deg["stock"]["arm"]
    kept = [each.kept for each in manifest.residual.values()]
    assert (tmp_path / "out/residual.npz").exists() == any(kept)
    assert StoredFit.load(tmp_path / "out").recordings
