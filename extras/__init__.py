"""What only a flag or a kind of file asks for. A fork can delete this folder.

It imports the parts, and knows nothing of runs or commands. The harness imports it lazily.
"""
