"""Scores fits of a real arm's logs with gaps cut into them, against fits of the whole logs.

Each of the five logs loses three stretches of one length, at random places. The seed of the search
moves the score too, so each case is fitted with several, which also draw the places.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.data import arm_rms, full_errors_deg, mjcf_errors_deg, real_logs
from sim2real_calib.calibrate import calibrate

_GAPS_S = (0.15, 1.0, 5.0)
_GAPS_PER_LOG = 3


def _with_gaps(log: Path, folder: Path, gap_s: float, rng: np.random.Generator) -> Path:
    header, *rows = log.read_text(encoding="utf-8").splitlines(keepends=True)
    time_s = np.array([float(row.partition(",")[0]) for row in rows])
    starts_s = rng.uniform(time_s[0], time_s[-1] - gap_s, (_GAPS_PER_LOG, 1))
    lost = ((starts_s < time_s) & (time_s < starts_s + gap_s)).any(axis=0)
    (folder / log.name).write_text("".join([header, *np.array(rows)[~lost]]), encoding="utf-8")
    return folder / log.name


def _scores_deg(gap_s: float, seed: int) -> tuple[float, float]:
    """Return the RMS error on arm_a/check of the drop-in and of the full model."""
    rng, scored = np.random.default_rng([seed, round(1000 * gap_s)]), real_logs("arm_a/check")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        logs = [_with_gaps(log, work, gap_s, rng) for log in real_logs("arm_a/fit")]
        calibrate(logs, out := work / "out", seed=seed)
        return arm_rms(mjcf_errors_deg(out, scored)), arm_rms(full_errors_deg(out, scored))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gaps", description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="fits for each length of gap (4)")
    seeds = range(parser.parse_args().seeds)
    print("| Gaps, s | Model | By seed, ° | Mean | Worst | Mean, worst against the whole logs' |")
    print("|---|---|---|---|---|---|", flush=True)
    scores_deg = {}
    for gap_s in (0.0, *_GAPS_S):
        scores_deg[gap_s] = np.array([_scores_deg(gap_s, seed) for seed in seeds]).T
        for model, own, whole in zip(
            ("drop-in", "full"), scores_deg[gap_s], scores_deg[0.0], strict=True
        ):
            print(
                f"| {gap_s:g} | {model} | {', '.join(f'{score:.3f}' for score in own)} "
                f"| {own.mean():.3f} | {own.max():.3f} "
                f"| {own.mean() / whole.mean() - 1:+.1%}, {own.max() / whole.max() - 1:+.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
