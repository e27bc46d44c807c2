"""One module for each command: what it does, as a function on a session."""
