"""Tables, folders and tars of other toolkits, converted to rows of our own form."""
