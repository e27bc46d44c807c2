"""The potentials, their files and their records."""
