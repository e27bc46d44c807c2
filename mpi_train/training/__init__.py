"""The training loop, what it advances, and what it writes."""
