"""Everything that people and agents read, as folds over the journal."""
