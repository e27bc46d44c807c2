"""Physical properties of structures, as models predict them, side by side."""
