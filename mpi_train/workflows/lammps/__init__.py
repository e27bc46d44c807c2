"""The model as a pair style of an unmodified LAMMPS."""
