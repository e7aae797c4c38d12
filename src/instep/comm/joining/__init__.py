"""How the workers of a job find each other."""
