"""What makes a long run safe. Each guarantee has one owner:

    flags.py       the command line and --config
    start.py       where a command starts: the same losses, and no trained model lost
    run.py         the run's folder: what is saved, and when
    checkpoint.py  the stored format, with migrations.py and recall.py for earlier ones
    hold_out.py    no score from speech that was trained on, by fingerprints.py
    health.py      no save from a run that has diverged, or has lost its audio
    skipped.py     every utterance that was left out is named
    memory.py      no step runs out of memory
    ranks.py       ranks agree, and signals.py and workers.py end them cleanly

It imports the parts, and `extras/` only where a flag or a file asks for it.
"""
