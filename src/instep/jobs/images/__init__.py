"""The `images` job, and the image handling that the other classifiers share with it."""
