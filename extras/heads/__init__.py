"""Two decoders that train beside CTC on the same encoder: attention, and a transducer.

Each is a `Decoder`. Its `losses` trains it, and lets it rescore what CTC's search has found.
The blank's id stands for a sentence's start and end, as no transcript holds it.
"""
