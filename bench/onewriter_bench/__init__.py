"""`onewriter bench`: the product beside direct SQLite, in real processes."""
