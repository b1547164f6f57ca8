"""The demo: a run with no --train, on synthetic speech."""
