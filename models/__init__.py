"""Foreign files, turned into graphs."""
