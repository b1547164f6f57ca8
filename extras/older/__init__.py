"""What checkpoints of earlier formats need. Only `checkpoint.migrate` knows the formats."""
