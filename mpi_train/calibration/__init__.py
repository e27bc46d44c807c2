"""Adapting a model to a data set before the first step."""
