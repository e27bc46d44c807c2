"""Dynamics and relaxation, with the guards that notice when a model leads them astray."""
