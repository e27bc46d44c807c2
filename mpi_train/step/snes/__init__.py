"""NEP's separable natural evolution strategy, on the output layer and the per-element scales."""
