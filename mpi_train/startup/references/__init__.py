"""Reference energies: fitting them to a data set, and keeping a model's record of them."""
