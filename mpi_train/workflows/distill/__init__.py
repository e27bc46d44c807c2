"""Distillation: structures that a teacher labels, and the comparison with its student."""
