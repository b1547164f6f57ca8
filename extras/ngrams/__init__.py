"""N-gram language models: reading and estimating them, and their part in a search."""
