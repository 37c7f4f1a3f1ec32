"""The same calls on PostgreSQL. Only this package imports psycopg and sqlglot.

A call is packed as it would be for a broker, and `writer` carries it out on a `session`.
"""
