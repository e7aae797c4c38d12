"""What the engine and its clients both speak of: batches, means, seeds and saved state."""
