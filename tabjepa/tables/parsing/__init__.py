"""Type inference and parsing for columns of text. The entry points are in `column_format`."""
