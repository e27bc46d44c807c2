"""Training several models at once: tuned settings, committees and an evolution strategy."""
