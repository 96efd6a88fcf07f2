"""The kernel's own bare repository, and sealing into it."""
