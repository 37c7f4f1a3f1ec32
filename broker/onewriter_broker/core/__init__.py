"""The broker's decisions: who writes next, what is in a group, and who gets which reply.

Nothing in this package touches a socket, a file or a clock. It is given a `Port`, a `Store` and a
function that tells the time, so that a simulation can stand in for all three.
"""
