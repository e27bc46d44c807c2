"""Optimizers and learning-rate schedules, on flat buffers."""
