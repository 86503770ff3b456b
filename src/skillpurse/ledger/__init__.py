"""The rules, and the stores that run them. Knows nothing of models or skills."""
