"""People's manifests, tables, folders and tars into the index, and which rows a run uses."""
