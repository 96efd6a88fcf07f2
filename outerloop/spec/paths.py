"""Patterns of paths in a tree, as scopes, artifacts and scorers' inputs give them."""

from fnmatch import fnmatchcase


def under(path: str, patterns: list[str]) -> bool:
    """Whether a path is one of the files, lies in one of the folders, or matches one of the globs."""
    return any(
        pattern in (".", path) or path.startswith(pattern + "/") or fnmatchcase(path, pattern)
        for pattern in (pattern.rstrip("/") for pattern in patterns)
    )
