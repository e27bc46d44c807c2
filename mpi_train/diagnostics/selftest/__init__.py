"""Trying every path on a device, each in a process of its own."""
