"""Bare losses: reading what one is a mean of, and checking that reading on parts of a batch."""
