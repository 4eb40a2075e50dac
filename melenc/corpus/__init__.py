"""The corpus job: a tree of recordings in, a tree of features out."""
