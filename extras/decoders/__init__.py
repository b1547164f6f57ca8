"""The decoders that Parakeet TDT and Whisper were published with, kept beside a CTC head of ours.

Each has `losses(states, frames, targets, languages)` to train it, and `keep_to(language)`. Both
write capitals and punctuation, in tokens of their own.
"""
