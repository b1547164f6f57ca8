"""Published encoders, and reading their files."""
