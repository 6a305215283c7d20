"""What the learned residual gains on arm_a/check, which has no say in what is kept."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.data import arm_rms, full_errors_deg, real_logs
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.fit.pipeline import fit_recordings, with_residual
from sim2real_calib.logs.read import read_log
from sim2real_calib.model.base import BaseModel
from sim2real_calib.results.arm_fit import write_folder


def main() -> None:
    logs, scored = [read_log(path) for path in real_logs("arm_a/fit")], real_logs("arm_a/check")
    result = fit_recordings(logs, base=BaseModel.load(None))
    start_s = time.process_time()
    learned = with_residual(result).learned
    assert learned
    print(f"Learned in {time.process_time() - start_s:.1f} s of CPU time.")
    with tempfile.TemporaryDirectory() as name:
        write_folder(result, folder := Path(name))
        before = full_errors_deg(folder, scored)
        if learned.residual:
            learned.residual.save(folder)
        after = full_errors_deg(folder, scored)

    print("| Error, ° | Held out of arm_a/fit | Kept | arm_a/check |\n|---|---|---|---|")
    held_out = np.degrees([learned.rms_before, learned.rms_after])
    checked = np.sqrt([np.mean(before**2, axis=0), np.mean(after**2, axis=0)])
    for joint, held, kept, check in zip(JOINTS, held_out.T, learned.kept, checked.T, strict=True):
        print(f"| {joint} | {_change(*held)} | {'yes' if kept else 'no'} | {_change(*check)} |")
    print(f"| Five arm joints | | | {_change(arm_rms(before), arm_rms(after))} |")


def _change(before: float, after: float) -> str:
    return f"{before:.3f} → {after:.3f}"


if __name__ == "__main__":
    main()
