"""One run: the built-in loop, `exec`, agent profiles, the sandbox and the result."""
