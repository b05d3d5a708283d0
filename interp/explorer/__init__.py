"""The browser explorer. It holds no analysis: every number comes from a call of the public API."""
