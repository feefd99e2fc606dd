"""From a live module to a canonical graph.

It is not called `capture`, since a package of that name would hide `secateur.capture`.
"""
