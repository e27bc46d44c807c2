"""Measuring the training step and prediction, beside stock MatterSim where that is installed."""
