"""The state root: journals, their paths and packing."""
