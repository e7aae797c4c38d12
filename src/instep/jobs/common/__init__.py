"""What all jobs share: their flags, and the set-up that follows from them."""
