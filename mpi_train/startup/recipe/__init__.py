"""The defaults that depend on the data, the starting model or the hosts."""
