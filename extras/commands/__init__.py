"""What the commands beside train.py and decode.py have in common."""
