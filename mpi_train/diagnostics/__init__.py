"""Checking and timing a device: `selftest` and `bench`."""
