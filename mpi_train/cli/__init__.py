"""The command line: from words to a command's settings, and from its end to an exit status."""
