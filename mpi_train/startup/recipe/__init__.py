"""The defaults that depend on the data, the starting model or the hosts.

`choice.choose_recipe` works them all out, from what `preparation.measure` has found.
docs/dev/optimization.md explains the rules, and docs/benchmarks/ has the experiments.
"""
