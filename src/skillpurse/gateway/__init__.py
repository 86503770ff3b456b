"""The gate's HTTP face: the providers' own routes, metered, and the host's tools."""
