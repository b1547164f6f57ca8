"""The jobs of `prepare.py`: checking, packing and downloading corpora."""
