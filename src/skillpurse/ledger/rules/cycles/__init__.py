"""The Cycles protocol's rules, on the same accounts as the gate's."""
