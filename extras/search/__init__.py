"""A search with more than a beam: --lm, --hotwords, --mode and --tune."""
