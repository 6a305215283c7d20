"""The calibration folder, report and summary of a fit with ``--parameters``."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from sim2real_calib.arrays import Floats, rms
from sim2real_calib.estimation.posterior import correlations, sloppy_directions
from sim2real_calib.logs.recording import Recording, digest
from sim2real_calib.mjcf_fit.pipeline import RigFit
from sim2real_calib.mjcf_fit.prediction import Trace
from sim2real_calib.model.calibration import FORMAT, REPORT_NAME, read_manifest
from sim2real_calib.model.residual import Learned
from sim2real_calib.results import report
from sim2real_calib.results.folder import publishing
from sim2real_calib.results.report import Document, significant

type Traces = Mapping[str, Sequence[Trace]]

_TITLES = {"stock": "Stock model", "fitted": "Fitted model"}
_SAMPLES = 256
_MOST_CHANNELS = 12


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
    samples = fit.posterior.sample(centre, _SAMPLES, np.random.default_rng(result.seed))
    with publishing(out, manifest["model"], fit.published.spec, manifest, page, samples) as draft:
        if result.learned and result.learned.residual:
            result.learned.residual.save(draft)


def summarise(folder: Path) -> str:
    """Return the values, the errors before and after, what to know, and where the files are."""
    manifest = read_manifest(folder)
    width = max(map(len, [*manifest["parameters"], *manifest["columns"]]))
    lines = ["Parameters, with 95% intervals:"]
    for name, entry in manifest["parameters"].items():
        value = f"{entry['value']:.5g} {entry['unit'].strip('1')}"
        lines.append(f"  {name:{width}}  {value:20} {entry['low']:.5g} to {entry['high']:.5g}")
    if held_out := manifest["held_out"]:
        lines.append(f"RMS error on {held_out['duration_s']:.3g} s that the fit had not seen:")
        lines += [
            f"  {name:{width}}  {errors['stock']:.3g} → {errors['fitted']:.3g}"
            f"  (noise {manifest['columns'][name]['noise']:.3g})"
            for name, errors in held_out["rms"].items()
        ]
    lines += report.bullets(_findings(manifest))
    return "\n".join(
        [*lines, f"Model:  {folder / manifest['model']}", f"Report: {folder / REPORT_NAME}"]
    )


def _findings(manifest: Document) -> list[str]:
    return [each["text"] for each in manifest["findings"]] + report.residual_findings(manifest)


def _manifest(result: RigResult, traces: Traces) -> Document:
    fit, objective = result.fit, result.fit.study.objective
    names = [signal.name for signal in fit.study.outputs]
    # People share these files, so they hold no folder of the user's.
    shown = {log.name: report.short_name(log.name) for log in (*result.logs, *result.validate)}
    own_space = "your features" if objective.features else "the columns"
    return {
        "format": FORMAT,
        "model": mjcf_name(result.model),
        "joints": {},
        "parameters": {
            name: asdict(p)
            | {key: significant(getattr(p, key)) for key in ("value", "low", "high")}
            for name, p in fit.parameters.items()
        },
        "findings": [asdict(finding) for finding in fit.findings],
        "correlations": correlations(fit.posterior),
        "sloppy_directions": list(sloppy_directions(fit.posterior)),
        "columns": {
            n: {"noise": significant(x)} for n, x in zip(names, fit.study.noise, strict=True)
        },
        "held_out": _held_out(traces, names) if fit.held_out else None,
        "residual": report.describe_residual(result.learned, names),
        "objective": {
            "loss": objective.loss,
            "space": f"the site {objective.tool_tip}" if objective.tool_tip else own_space,
            "weights": {
                shown.get(name, name): float(weight) for name, weight in objective.weights.items()
            },
        },
        "logs": [
            {
                "name": shown[log.name],
                "samples_sha256": digest(log),
                "fitted": logs is result.logs,
            }
            for logs in (result.logs, result.validate)
            for log in logs
        ],
        "base_model": result.model.name,
        "seed": result.seed,
        "versions": report.versions(),
    }


def _held_out(traces: Traces, names: Sequence[str]) -> Document:
    errors = {key: rms(np.concatenate([t.errors for t in each])) for key, each in traces.items()}
    return {
        "duration_s": significant(
            sum(np.ptp(t.stretch.motion.time_s[t.rows]) for t in traces["fitted"])
        ),
        "rms": {
            name: {key: significant(each[index]) for key, each in errors.items()}
            for index, name in enumerate(names)
            if np.isfinite(errors["fitted"][index])
        },
    }


def _report(name: str, manifest: Document, result: RigResult, traces: Traces) -> str:
    fit, study = result.fit, result.fit.study
    pairs = report.some_traces([*zip(*traces.values(), strict=True)])
    scores = manifest["held_out"]["rms"].items() if fit.held_out else ()
    context = {
        "title": f"Fit of {result.model.stem}: {name}",
        "findings": _findings(manifest),
        "titles": _TITLES,
        "worst": max(
            scores, key=lambda s: s[1]["fitted"] / manifest["columns"][s[0]]["noise"], default=None
        ),
        "bindings": {binding.parameter.name: binding for binding in study.rig.bindings},
        "shown_units": {"1": ("", 1)},
        "digits": 5,
        "plots": {
            "traces": [_trace(manifest["columns"], *pair) for pair in pairs],
            "panels": [
                report.panel(title, values, {"fitted": np.log10(costs)}, 3)
                for title, (values, costs) in result.curves.items()
            ],
        },
    }
    return report.render("rig.html", manifest | context)


def _trace(columns: Document, stock: Trace, shown: Trace) -> Document:
    run, motion = shown.stretch.run, shown.stretch.motion
    rows = report.some_rows(motion.time_s, shown.start_s)
    tables = {"measured": motion.readings, "stock": stock.outputs, "fitted": shown.outputs}
    time_s = motion.time_s[rows]
    read = [
        (i, *each)
        for i, each in enumerate(columns.items())
        if np.isfinite(motion.readings[:, i]).any()
    ]
    return {
        "title": f"{report.short_name(run.name)}, {time_s[0]:.3g}–{time_s[-1]:.3g} s",
        "time_s": time_s.round(6).tolist(),
        "channels": {
            name: {
                key: report.plotted(table[rows, index], 2 - math.floor(math.log10(column["noise"])))
                for key, table in tables.items()
            }
            for index, name, column in read[:_MOST_CHANNELS]
        },
    }
