"""Timing steps, predictions and dynamics, beside stock MatterSim where that is installed."""
