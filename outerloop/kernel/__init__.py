"""The driver, its effects, the tick and the leg."""
