"""How workers find each other, exchange tensors and notice that one is missing."""
