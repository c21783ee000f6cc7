"""Run a study: `study_runner` orchestrates it, and a backend executes its runs in this process or on Ray.

This module imports nothing, because every process that Ray starts for a study imports it.
"""
