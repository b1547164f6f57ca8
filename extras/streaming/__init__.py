"""One encoder for live speech and for whole files: `train.py --streaming`."""
