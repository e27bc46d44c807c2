"""Tests of a device and forecasts of speed, made before a long job."""
