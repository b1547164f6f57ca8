"""The effects beyond the defaults, their sources of sound, and hearing what they do."""
