"""What only a flag, a command or a kind of file asks for. A fork can delete this folder.

Default training, resuming, and greedy and beam decoding never import it.
"""
