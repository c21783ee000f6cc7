"""The report of a study: its verdict, warnings, tables and figures, and the HTML page that shows them.

`results.ReportData` reads a study directory, and `page.write_page` renders it. Each `make_*_table` function returns a
numeric `tables.ReportTable`, and each `plot_*` function a `plotting.ReportFigure`.
"""
