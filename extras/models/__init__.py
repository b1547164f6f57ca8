"""Building a model other than ours with CTC."""
