"""What surrounds the loop: start-up, resuming, saving, the memory trial, progress, warnings."""
