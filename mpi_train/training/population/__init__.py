"""Training several models at once: a committee, or members that compete by pbt."""
