"""Prints the figures of docs/any-model.md: a pendulum, a ball and an arm. Name parts to run."""

import argparse
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.data import SHARED
from benchmarks.rig_peer import fit_rig_peer
from scenarios import rigs
from sim2real_calib.arm.so101 import MJCF_PATH
from sim2real_calib.arrays import Floats
from sim2real_calib.identify import Objective, Unknown, identify
from sim2real_calib.mjcf_fit import Loss
from sim2real_calib.mjcf_fit.model import Rig, read_unknowns
from sim2real_calib.model.base import load_mjcf
from sim2real_calib.results.fit_result import FitResult

_DRAWS = range(100, 110)
_MAKERS_MODEL = SHARED / "models/so101/so101_new_calib.xml"


@dataclass(frozen=True)
class Case:
    """A model, what is fitted of it, and the truth."""

    model: Path
    unknowns: Mapping[str, Unknown]
    apply: rigs.Apply
    truth: Mapping[str, float]

    def ours(
        self,
        work: Path,
        log: rigs.Log,
        positions: Floats,
        other: rigs.Log | None = None,
        loss: Loss = "huber",
    ) -> tuple[FitResult, Path, tuple[float, float]]:
        """Return the fit, its model, and the seconds to its final values and to its end.

        With an ``other`` run to score on, it fits the log once, as mujoco.sysid does.
        """
        out, stages_s = Path(tempfile.mkdtemp(dir=work)), {}
        path = log.save(out / "log.csv", positions)
        validate = [other.save(out / "other.csv", other.positions)] if other else []
        start_s = time.perf_counter()
        fit = identify(
            [path],
            out,
            model=self.model,
            parameters=self.unknowns,
            validate=validate,
            objective=Objective(loss),
            progress=lambda stage: stages_s.update({stage: time.perf_counter() - start_s}),
        )
        # mujoco.sysid is handed its arrays, so reading the file does not count.
        values_s = (
            stages_s["Estimating the uncertainty"]
            - stages_s["Fitting"]
            + stages_s["Reading the logs"]
        )
        return fit, out / self.model.name, (values_s, time.perf_counter() - start_s)

    def peer(self, log: rigs.Log, positions: Floats) -> tuple[dict[str, float], float, float]:
        """Return mujoco.sysid's values, its RMS error and its seconds, from the same start."""
        started = Rig(*load_mjcf(self.model)).bound(self.unknowns).space.medians
        ranges = {n: (started[n].item(), u.min, u.max) for n, u in self.unknowns.items()}
        return fit_rig_peer(self.model, self.apply, ranges, log, positions)

    def worst(self, fit: FitResult) -> float:
        return max(abs(p.value / self.truth[name] - 1) for name, p in fit.parameters.items())

    def held(self, fit: FitResult) -> int:
        return sum(p.low <= self.truth[name] <= p.high for name, p in fit.parameters.items())


def _case(name: str, apply: rigs.Apply, truth: Mapping[str, float]) -> Case:
    model = MJCF_PATH if name == "so101" else rigs.EXAMPLES / f"{name}.xml"
    return Case(model, read_unknowns(rigs.EXAMPLES / f"{name}.yaml"), apply, truth)


def _kinds(fit: FitResult) -> set[str]:
    return {finding.kind for finding in fit.findings}


def _speed(values_s: Floats, whole_s: Floats, peer_s: Floats) -> str:
    return (
        f"{np.median(values_s):.2f} s ({np.median(whole_s):.2f} s from file to report) against "
        f"{np.median(peer_s):.2f} s: {np.median(peer_s / values_s):.1f} times as fast"
    )


def pendulum(work: Path) -> None:
    case, other, rows = _case("pendulum", rigs.set_pendulum, rigs.PENDULUM), rigs.pendulum(99), []
    for seed in _DRAWS:
        positions = (log := rigs.pendulum(seed)).measured(5e-4, seed)
        fit, model, seconds = case.ours(work, log, positions, other)
        ours = case.worst(fit), other.error(model), case.held(fit), *seconds
        values, _, took_s = case.peer(log, positions)
        rows.append([*ours, max(abs(x / case.truth[n] - 1) for n, x in values.items()), took_s])
    worst, error, held, *ours_s, peer_worst, peer_s = np.transpose(rows)
    for tool, errors in (("ours", worst), ("mujoco.sysid", peer_worst)):
        print(f"Pendulum, {tool}: the worst value is off by", *(f"{x:.2%}" for x in sorted(errors)))
    print(f"  Off the truth on another run by at most {1e3 * error.max():.3f} mrad")
    print(f"  {held.sum():.0f} of {4 * len(rows)} intervals hold.")
    print(f"  {_speed(ours_s[0], ours_s[1], peer_s)}")
    lacking = replace(case, unknowns={n: u for n, u in case.unknowns.items() if n != "delay"})
    fit, _, seconds = lacking.ours(work, log, positions)
    print(f"  No delay, {seconds[1]:.2f} s: {fit.findings[0].text}")
    for name, each in fit.parameters.items():
        print(f"    {name} {each.value:.3g}, from {each.low:.3g} to {each.high:.3g}")


def ball(work: Path) -> None:
    case, log = _case("ball", rigs.set_ball, rigs.BALL), rigs.ball()
    print("Ball: RMS error in mm, of which 0.5 is noise; median and worst of ten draws")
    for start in (*rigs.BALL_STARTS, (0.0151, 0.251)):
        pairs = zip(case.unknowns.items(), start, strict=True)
        started, rows = replace(case, unknowns={n: replace(u, start=x) for (n, u), x in pairs}), []
        for seed in _DRAWS:
            fit, model, seconds = started.ours(work, log, positions := log.measured(5e-4, seed))
            error = replace(log, positions=positions).error(model)
            rows.append([error, case.held(fit), *seconds, *started.peer(log, positions)[1:]])
        error, held, *ours_s, peer_error, peer_s = np.transpose(rows)
        ours, peer = (f"{1e3 * np.median(e):.2f}, {1e3 * e.max():.2f}" for e in (error, peer_error))
        print(
            f"  From {start}: {ours} (mujoco.sysid {peer}). {held.sum():.0f} of 20 intervals hold."
        )
        print(f"    {_speed(ours_s[0], ours_s[1], peer_s)}")


def arm(work: Path) -> None:
    own_case = _case("so101", rigs.set_arm, rigs.ARM)
    cases = [(own_case, amplitude_rad) for amplitude_rad in (0.1, 0.02, 0.4)]
    if _MAKERS_MODEL.exists():
        cases.append((replace(own_case, model=_MAKERS_MODEL), 0.1))
    for case, amplitude_rad in cases:
        log, other, rows, fits = rigs.arm(amplitude_rad, 100), rigs.arm(0.1, 99), [], []
        alike = rigs.arm(amplitude_rad, 99)
        for seed in _DRAWS:
            fit, model, seconds = case.ours(work, log, positions := log.measured(2e-3, seed), alike)
            values, peer_error, peer_s = case.peer(log, positions)
            theirs = other.distance(rigs.planted(MJCF_PATH, case.apply, values))
            errors = 1e3 * np.array([other.error(model), alike.error(model), theirs])
            rows.append([*errors, case.held(fit), *seconds, peer_error, peer_s])
            fits.append(fit)
        error, own, peer_off, held, values_s, whole_s, peer_errors, peers_s = np.transpose(rows)
        print(f"{case.model.name} at {amplitude_rad} rad: off the truth on another run, in mrad")
        for title, x in {
            "0.1 rad": error,
            "its amplitude": own,
            "0.1 rad, sysid": peer_off,
        }.items():
            print(f"  Of {title}: {x.min():.2f} to {x.max():.2f}, median {np.median(x):.2f}")
        poor = sum(not fit.parameters["friction"].identified for fit in fits)
        print(f"  Friction poor in {poor}; {held.sum():.0f} of 60 intervals hold")
        for kind in ("weak_excitation", "saturation", "missing_mechanism"):
            print(f"  {kind} in {sum(kind in _kinds(fit) for fit in fits)}")
        print(
            f"  {_speed(values_s, whole_s, peers_s)}; at the noise in {sum(peer_errors < 2.1e-3)}"
        )


def scrambled(work: Path) -> None:
    """Each run keeps its commands and its readings, but the readings come in any order."""
    case = _case("pendulum", rigs.set_pendulum, rigs.PENDULUM)
    losses: list[Loss] = ["huber", "mmd", "wasserstein"]
    case = replace(case, unknowns={n: u for n, u in case.unknowns.items() if n != "delay"})
    for loss in losses:
        rows = []
        for seed in _DRAWS[:5]:
            log, random = rigs.pendulum(seed, delay=0), np.random.default_rng(seed)
            fit, _, seconds = case.ours(
                work, log, random.permutation(log.measured(5e-4, seed)), loss=loss
            )
            rows.append([case.worst(fit), case.held(fit), *seconds])
        worst, held, _, took_s = np.transpose(rows)
        print(
            f"Shuffled readings, {loss}: the worst value is off by {worst.min():.1%} to "
            f"{worst.max():.1%}; {held.sum():.0f} of 15 intervals hold; {np.median(took_s):.1f} s"
        )


def main() -> None:
    parts = {part.__name__: part for part in (pendulum, ball, arm, scrambled)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.any_model", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    with tempfile.TemporaryDirectory() as work:
        for name in parser.parse_args().parts or parts:
            parts[name](Path(work))


if __name__ == "__main__":
    main()
