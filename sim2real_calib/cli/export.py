"""Refit a calibration for a training simulator, or for domain randomisation."""

import argparse
import textwrap
from pathlib import Path

from sim2real_calib.cli.progress import stages
from sim2real_calib.export import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets = "; ".join(f"{name}: {meaning}" for name, meaning in TARGETS.items())
    parser.add_argument("folder", type=Path, metavar="DIR", help="a calibration, or a history")
    parser.add_argument("--to", required=True, choices=TARGETS, metavar="TARGET", help=targets)
    parser.add_argument("--out", type=Path, help="a new folder (default: DIR/export/TARGET)")
    parser.add_argument(
        "--timestep", type=float, metavar="SECONDS", help="your physics step (default: the model's)"
    )
    parser.add_argument("--urdf", type=Path, metavar="FILE", help="your URDF, for --to urdf")


def run(arguments: argparse.Namespace) -> int:
    from sim2real_calib.drift.history import in_use
    from sim2real_calib.export.write import export, in_words

    folder = in_use(arguments.folder)
    out: Path = arguments.out or folder / "export" / arguments.to
    with stages() as begin:
        begin("Reading the calibration")
        statement = export(
            folder,
            arguments.to,
            out,
            timestep_s=arguments.timestep,
            urdf=arguments.urdf,
            progress=begin,
        )
    error, *notes = in_words(statement)
    print(f"\n{textwrap.fill(error, 99)}")
    for note in notes:
        print(textwrap.fill(note, 99, initial_indent="- ", subsequent_indent="  "))
    print(f"Wrote {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")
    return 0
