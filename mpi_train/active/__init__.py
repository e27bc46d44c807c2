"""Active learning: choosing the structures that are most worth labelling."""
