"""Two decoders that train beside CTC on the same encoder: attention, and a transducer.

Each has `blocks`, whose matrices Muon steps, and an `embedding` and a `head` with an utterance for
each token. Its `losses` trains it, and lets it rescore what CTC's search has found.

The blank's id stands for a sentence's start and end, as no transcript holds it.
"""
