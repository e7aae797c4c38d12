"""`prepare`, for other libraries' trainers. It uses instep's public names alone."""
