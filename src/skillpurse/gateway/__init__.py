"""The gate's HTTP face: the model dialects, the host tools and MCP."""
