"""Who am I: from the environment's variables to a frozen record."""
