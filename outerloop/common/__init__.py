"""Small standard-library tools that every layer may use."""
