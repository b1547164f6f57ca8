"""ELAN, Praat, subtitle and STM files: their stretches of speech in, and drafts out."""
