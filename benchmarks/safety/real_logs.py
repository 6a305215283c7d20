"""Lists where real arms' logs would have raised a stop."""

from benchmarks.data import real_logs
from scenarios.tracking import first_stop

FREE = ("arm_a/fit", "arm_a/check", "arm_a/earlier", "arm_b")
TOUCHING = "arm_a/touching"


def main() -> bool:
    right = True
    for folder in (*FREE, TOUCHING):
        for log in real_logs(folder):
            stop = first_stop(log)
            right &= bool(stop) == (folder == TOUCHING)
            print(f"{folder}/{log.stem}: {stop or 'no stop'}")
    return right
