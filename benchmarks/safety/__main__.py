"""Measures the figures in docs/safety.md. The exit status is 1 if any misses its target."""

import argparse
import sys

from benchmarks.safety import arms, busy, matrix, real_logs, soak

_PARTS = {
    "faults": matrix.main,
    "logs": real_logs.main,
    "arms": arms.main,
    "soak": soak.main,
    "busy": busy.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.safety", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=_PARTS, help="all of them take about an hour")
    met = [_PARTS[part]() for part in parser.parse_args().parts or _PARTS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
