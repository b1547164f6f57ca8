"""The bodies of the commands beside train.py and decode.py. A fork can delete this folder."""
