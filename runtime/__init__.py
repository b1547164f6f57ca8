"""What any part may stand on: ranks, worker processes, safe files, flags and plots."""
