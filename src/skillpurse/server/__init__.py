"""The served store: the Cycles routes, the gate routes, keys and the console."""
