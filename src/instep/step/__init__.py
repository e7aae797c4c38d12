"""One micro-batched backward pass, and the exchange that ends it."""
