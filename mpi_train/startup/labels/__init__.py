"""The review of a data set's labels: wrong units and signs, offsets and outliers."""
