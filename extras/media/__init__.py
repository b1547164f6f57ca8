"""Audio that soundfile cannot be trusted with."""
