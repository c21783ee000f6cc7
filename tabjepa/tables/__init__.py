"""Table input and output, and the conversion of columns to numbers. Nothing here depends on a model.

`io` reads and writes files, and `parsing` infers what a column of text contains. The other modules work on DataFrames.
"""
