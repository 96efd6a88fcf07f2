"""A kernel for autonomous research runs. The interface is the `outerloop` command."""

__version__ = "0.1.0"
__all__ = ["__version__"]
