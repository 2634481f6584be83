"""Measurements of Onceward, alone and beside its peers. Run them from the repository's root."""
