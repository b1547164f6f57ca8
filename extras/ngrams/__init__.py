"""N-gram language models: reading, estimating, and tuning their weights."""
