"""The operator's commands, and the client inside a leg."""
