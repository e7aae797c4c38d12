"""All that is there for speed alone. Each saves a tenth or more on some benchmark."""
