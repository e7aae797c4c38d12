"""One training step. `step.py` has it from top to bottom."""
