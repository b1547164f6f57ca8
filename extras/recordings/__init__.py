"""Recordings of any length to timed words and subtitles."""
