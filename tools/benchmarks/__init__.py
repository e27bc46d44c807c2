"""The figures of docs/benchmarks/: one module for each page, and one function for each case."""
