"""The effects beyond the defaults, and their sources of sound."""
