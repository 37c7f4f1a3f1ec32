"""Many processes, one SQLite file, one writer."""
