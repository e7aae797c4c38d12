"""`instep doctor`."""
