"""Logs, rigs and faults with known truth, which the tests and the benchmarks share."""
