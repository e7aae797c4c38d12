"""A run's folder, and files that are whole or absent."""
