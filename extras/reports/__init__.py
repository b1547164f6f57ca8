"""A report with more than a score: --against, --by and --plot."""
