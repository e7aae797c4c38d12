"""Which samples go where, and how they are loaded."""
