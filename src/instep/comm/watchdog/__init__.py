"""Noticing a worker that has failed, is stuck or is slow, and saying so once."""
