"""Writes a noisy log for each model in examples/."""

import argparse
from pathlib import Path

from scenarios.rigs import arm, ball, pendulum


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a noisy log for each model in examples/.")
    parser.add_argument("out", type=Path, metavar="DIR", help="a new folder")
    (out := parser.parse_args().out).mkdir(parents=True)
    logs = {"pendulum": (pendulum(0), 5e-4), "ball": (ball(), 5e-4), "so101": (arm(0.1, 0), 2e-3)}
    for name, (log, noise) in logs.items():
        print(log.save(out / f"{name}.csv", log.measured(noise, 0)))


if __name__ == "__main__":
    main()
