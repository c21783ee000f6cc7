"""In-context prediction on numeric tables.

`in_context` runs a network on one context, `ensemble` averages over views of a table, and `full_table` extends that to
tables of any length. The other modules are the statistical components of `full_table`.
"""
