"""Pictures of one utterance: its features, and its way from CTC's peaks to a text."""
