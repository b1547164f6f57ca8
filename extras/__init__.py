"""What only a flag, a command or a kind of file asks for. A fork can delete this folder.

The thirteen files at the top train, resume and decode without it. It imports them freely, and they
reach it through a few doors, each a plain `import` in the branch that needs it.
"""
