"""What is built on the trainer: active learning, distillation, properties and LAMMPS."""
