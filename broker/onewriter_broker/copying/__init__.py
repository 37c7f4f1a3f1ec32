"""Copies of live databases (`snapshot`) and of live directories (`mirror`).

Closing a file drops all of its process's locks on it, and this package opens databases as plain
files. So it runs in a process that has no other use for them. The exceptions are `pages`,
`partial` and `errors`, which reach a source through apsw alone and are safe in a broker.
"""
