"""The figures in docs/safety.md. Run ``python -m benchmarks.safety --help``."""
