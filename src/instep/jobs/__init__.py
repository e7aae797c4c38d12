"""The built-in jobs. They use the public API alone, and read as examples."""
