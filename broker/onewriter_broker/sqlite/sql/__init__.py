"""A client's statements: what each may do, what is known of it, and stepping it."""
