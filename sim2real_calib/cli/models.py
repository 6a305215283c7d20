"""The commands that make and use a model: ``fit``, ``replay`` and ``export``."""

import textwrap
from argparse import Namespace
from pathlib import Path

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.calibrate import calibrate
from sim2real_calib.cli.logs import read_options
from sim2real_calib.cli.terminal import BeginStage, stages
from sim2real_calib.drift.history import in_use
from sim2real_calib.errors import InputError
from sim2real_calib.identify import Objective, identify
from sim2real_calib.logs.csv_log import check_replaceable, write_prediction
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Recording
from sim2real_calib.mjcf_fit.prediction import StoredRig
from sim2real_calib.model.calibration import read_manifest
from sim2real_calib.model.replay import predict
from sim2real_calib.results import mjcf_fit
from sim2real_calib.results.summary import summarise

_SERVO_ONLY = ("prior", "alignment", "assume")
_FIELDS_ONLY = ("loss", "weight", "tool_tip", "cost_curves")

type Replayed = tuple[Recording, tuple[Floats, dict[str, Floats]]]


def fit(arguments: Namespace) -> int:
    if arguments.seed < 0:
        raise InputError("--seed must not be negative")
    for name in _SERVO_ONLY if arguments.parameters else _FIELDS_ONLY:
        if getattr(arguments, name):
            verb = "does not go with" if arguments.parameters else "needs"
            raise InputError(f"--{name.replace('_', '-')} {verb} --parameters")
    with stages() as progress:
        summary = (_fit_fields if arguments.parameters else _fit_servos)(arguments, progress)
    print(f"\n{summary}")
    return 0


def replay(arguments: Namespace) -> int:
    with stages() as progress:
        progress("Replaying")
        recording, rows = _replay(arguments)
    for note in recording.notes:
        print(f"- {note}")
    print(f"Wrote {rows} rows to {arguments.out}")
    return 0


def export(arguments: Namespace) -> int:
    from sim2real_calib.export import write  # It loads parts of SciPy that a fit does without.

    folder = in_use(arguments.folder)
    out: Path = arguments.out or folder / "export" / arguments.to
    with stages() as begin:
        begin("Reading the calibration")
        statement = write.export(
            folder,
            arguments.to,
            out,
            timestep_s=arguments.timestep,
            urdf=arguments.urdf,
            progress=begin,
        )
    error, *notes = write.in_words(statement)
    print(f"\n{textwrap.fill(error, 99)}")
    for note in notes:
        print(textwrap.fill(note, 99, initial_indent="- ", subsequent_indent="  "))
    print(f"Wrote {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")
    return 0


def _fit_servos(arguments: Namespace, progress: BeginStage) -> str:
    calibrate(
        arguments.logs,
        arguments.out,
        validate=arguments.validate,
        model=arguments.model,
        prior=arguments.prior,
        alignment=arguments.alignment,
        assume=arguments.assume,
        residual=arguments.residual,
        options=read_options(arguments),
        seed=arguments.seed,
        progress=progress,
    )
    return summarise(arguments.out)


def _fit_fields(arguments: Namespace, progress: BeginStage) -> str:
    identify(
        arguments.logs,
        arguments.out,
        parameters=arguments.parameters,
        model=arguments.model,
        validate=arguments.validate,
        objective=Objective(
            arguments.loss or "huber", dict(arguments.weight or ()), arguments.tool_tip
        ),
        residual=arguments.residual,
        cost_curves=arguments.cost_curves,
        options=read_options(arguments),
        seed=arguments.seed,
        progress=progress,
    )
    return mjcf_fit.summarise(arguments.out)


def _replay(arguments: Namespace) -> tuple[Recording, int]:
    out: Path = arguments.out
    try:
        check_replaceable(out)
        if out.resolve() == arguments.log.resolve():
            raise InputError(f"{out} is the log itself. Choose another file.")
        arguments.folder = in_use(arguments.folder)
        any_model = "model" in read_manifest(arguments.folder)
        recording, (time_s, columns) = (_of_fields if any_model else _of_servos)(arguments)
        if recording.episodes:
            rows = np.searchsorted([*recording.episodes.values()], time_s, side="right") - 1
            columns["episode"] = np.array([*recording.episodes], dtype=float)[rows]
        out.parent.mkdir(parents=True, exist_ok=True)
        write_prediction(out, time_s, columns)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    return recording, len(time_s)


def _of_servos(arguments: Namespace) -> Replayed:
    recording = read_log(arguments.log, read_options(arguments))
    return recording, predict(arguments.folder, recording, arguments.band)


def _of_fields(arguments: Namespace) -> Replayed:
    if arguments.band:
        raise InputError(f"{arguments.folder} was fitted with --parameters, so it has no --band")
    stored = StoredRig.load(arguments.folder)
    recording = stored.read(arguments.log, read_options(arguments))
    return recording, stored.predict(recording)
