"""The figures of from_scratch.md and fine_tuning.md in docs/benchmarks/."""
