"""Writes the folder of a fit with ``--parameters``: its calibration.json and its report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.estimation.posterior import correlations
from sim2real_calib.logs.recording import Recording, digest
from sim2real_calib.manifest import (
    Column,
    FittedField,
    MjcfLog,
    MjcfManifest,
    MjcfScores,
    ObjectiveEntry,
)
from sim2real_calib.mjcf_fit.pipeline import RigFit
from sim2real_calib.mjcf_fit.prediction import Trace
from sim2real_calib.model.calibration import SAMPLE_COUNT
from sim2real_calib.model.residual import Learned
from sim2real_calib.results import report, summary
from sim2real_calib.results.folder import publishing, write_files
from sim2real_calib.results.report import REPORT, Document, significant

type Traces = Mapping[str, Sequence[Trace]]

_TITLES = {"stock": "Stock model", "fitted": "Fitted model"}


@dataclass(frozen=True)
class RigResult:
    """A fit, with the model's file, the logs, and what was asked for beside it."""

    fit: RigFit
    model: Path
    logs: Sequence[Recording]
    validate: Sequence[Recording]
    seed: int
    learned: Learned | None
    curves: Mapping[str, tuple[Floats, Floats]]


def mjcf_name(model: Path) -> str:
    return f"{model.stem}.xml"


def write_rig_folder(result: RigResult, out: Path) -> None:
    fit, traces = result.fit, result.fit.compared()
    manifest = _manifest(result, traces)
    page = _report(out.resolve().name, manifest, result, traces)
    centre = fit.posterior.space.values(fit.posterior.mean)
    samples = fit.posterior.sample(centre, SAMPLE_COUNT, np.random.default_rng(result.seed))
    with publishing(out, manifest.model_name) as draft:
        write_files(draft, manifest, fit.published.spec, page, samples, result.learned)


def _manifest(result: RigResult, traces: Traces) -> MjcfManifest:
    fit, objective = result.fit, result.fit.problem.objective
    names = [signal.name for signal in fit.problem.outputs]
    # People share these files, so they hold no folder of the user's.
    shown = {log.name: report.short_name(log.name) for log in (*result.logs, *result.validate)}
    own_space = "your features" if objective.features else "the columns"
    return MjcfManifest(
        model=mjcf_name(result.model),
        parameters={name: _rounded(p) for name, p in fit.parameters.items()},
        findings=tuple(fit.findings),
        correlations=tuple(correlations(fit.posterior)),
        sloppy_directions=tuple(report.sloppy_directions(fit.posterior)),
        columns={n: Column(significant(x)) for n, x in zip(names, fit.problem.noise, strict=True)},
        held_out=_scores(traces, names) if fit.held_out else None,
        residual=report.residual_gains(result.learned, names),
        objective=ObjectiveEntry(
            loss=objective.loss,
            space=f"the site {objective.tool_tip}" if objective.tool_tip else own_space,
            weights={shown.get(name, name): float(x) for name, x in objective.weights.items()},
        ),
        logs=tuple(
            MjcfLog(shown[log.name], digest(log), fitted)
            for logs, fitted in ((result.logs, True), (result.validate, False))
            for log in logs
        ),
        base_model=result.model.name,
        seed=result.seed,
        versions=report.versions(),
    )


def _rounded(entry: FittedField) -> FittedField:
    value, low, high = map(significant, (entry.value, entry.low, entry.high))
    return replace(entry, value=value, low=low, high=high)


def _scores(traces: Traces, names: Sequence[str]) -> MjcfScores:
    errors = {key: rms(np.concatenate([t.errors for t in each])) for key, each in traces.items()}
    duration_s = sum(np.ptp(t.segment.motion.time_s[t.rows]) for t in traces["fitted"])
    by_column = {
        name: {key: significant(each[index]) for key, each in errors.items()}
        for index, name in enumerate(names)
        if np.isfinite(errors["fitted"][index])
    }
    return MjcfScores(significant(duration_s), by_column)


def _report(name: str, manifest: MjcfManifest, result: RigResult, traces: Traces) -> str:
    pairs = report.some_traces([*zip(traces["stock"], traces["fitted"], strict=True)])
    scores, columns = manifest.held_out.rms if manifest.held_out else {}, manifest.columns
    context = {
        "title": f"Fit of {result.model.stem}: {name}",
        "findings": summary.findings(manifest),
        "titles": _TITLES,
        "worst": max(scores, key=lambda c: scores[c]["fitted"] / columns[c].noise, default=None),
        "bindings": {each.parameter.name: each for each in result.fit.problem.rig.bindings},
        "shown_units": {"1": ("", 1)},
        "digits": 5,
        "plots": {
            "traces": [_trace(columns, *pair) for pair in pairs],
            "panels": [
                report.panel(title, values, {"fitted": np.log10(costs)}, 3)
                for title, (values, costs) in result.curves.items()
            ],
        },
    }
    return report.render("rig.html", context, manifest)


def _trace(columns: Mapping[str, Column], stock: Trace, fitted: Trace) -> Document:
    run, motion = fitted.segment.run, fitted.segment.motion
    rows = report.some_rows(motion.time_s, fitted.start_s)
    tables = {"measured": motion.readings, "stock": stock.outputs, "fitted": fitted.outputs}
    time_s, channels = motion.time_s[rows], dict[str, Document]()
    for index, (name, column) in enumerate(columns.items()):
        if np.isfinite(motion.readings[:, index]).any() and len(channels) < REPORT.channels:
            digits = 2 - math.floor(math.log10(column.noise))  # To a hundredth of the noise.
            channels[name] = {k: report.plotted(x[rows, index], digits) for k, x in tables.items()}
    return {
        "title": f"{report.short_name(run.name)}, {time_s[0]:.3g}–{time_s[-1]:.3g} s",
        "time_s": time_s.round(6).tolist(),
        "channels": channels,
    }
