"""The commands that make and use a model: ``fit``, ``replay`` and ``export``.

Each imports its own heavy parts, so that a fit of another model does not wait for numba.
"""

import textwrap
from argparse import Namespace
from pathlib import Path

import numpy as np

from sim2real_calib.cli.logs import read_options
from sim2real_calib.cli.terminal import BeginStage, stages
from sim2real_calib.errors import InputError
from sim2real_calib.logs.csv_log import check_replaceable, write_prediction
from sim2real_calib.results.fit_result import FitResult
from sim2real_calib.results.history import in_use

_SERVO_ONLY = ("prior", "alignment", "assume")
_FIELDS_ONLY = ("loss", "weight", "tool_tip", "cost_curves")


def fit(arguments: Namespace) -> int:
    if arguments.seed < 0:
        raise InputError("--seed must not be negative")
    for name in _SERVO_ONLY if arguments.parameters else _FIELDS_ONLY:
        if getattr(arguments, name):
            verb = "does not go with" if arguments.parameters else "needs"
            raise InputError(f"--{name.replace('_', '-')} {verb} --parameters")
    with stages() as begin:
        result = (_fit_fields if arguments.parameters else _fit_servos)(arguments, begin)
    print(f"\n{result.summary()}")
    return 0


def replay(arguments: Namespace) -> int:
    out: Path = arguments.out
    with stages() as begin:
        begin("Replaying")
        try:
            check_replaceable(out)
            if out.resolve() == arguments.log.resolve():
                raise InputError(f"{out} is the log itself. Choose another file.")
            result = FitResult.load(in_use(arguments.folder))
            recording = result.read_log(arguments.log, read_options(arguments))
            time_s, columns = result.predict(recording, arguments.band)
            if episodes := recording.episodes:
                rows = np.searchsorted(list(episodes.values()), time_s, side="right") - 1
                columns["episode"] = np.array(list(episodes), dtype=float)[rows]
            out.parent.mkdir(parents=True, exist_ok=True)
            write_prediction(out, time_s, columns)
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from error
    for note in recording.notes:
        print(f"- {note}")
    print(f"Wrote {len(time_s)} rows to {out}")
    return 0


def export(arguments: Namespace) -> int:
    from sim2real_calib.export import write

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


def _fit_servos(arguments: Namespace, progress: BeginStage) -> FitResult:
    from sim2real_calib.calibrate import calibrate

    return calibrate(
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


def _fit_fields(arguments: Namespace, progress: BeginStage) -> FitResult:
    from sim2real_calib.identify import Objective, identify

    return identify(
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
