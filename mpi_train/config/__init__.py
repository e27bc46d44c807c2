"""Every option, declared once, and how flags and TOML files set it."""
