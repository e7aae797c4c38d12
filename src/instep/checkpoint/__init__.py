"""Saving and resuming: the parts that own a run's state, and the stores that keep it."""
