"""Events, the fold and the rules. Nothing here does I/O."""
