"""The figures of docs/accuracy.md and docs/fine_tuning.md."""
