"""One training step: shards, gradient, exchange and update."""
