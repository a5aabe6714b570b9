"""From the options of a call to its plan: the columns, and everything that is to be estimated."""
