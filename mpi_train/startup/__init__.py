"""From settings and files to a model, data and a recipe that are ready to train."""
