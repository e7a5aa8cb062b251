"""The public functions: thin wrappers that name an operation and hand it to `route`."""
