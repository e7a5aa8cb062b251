"""Races against other libraries. `pytest bench` runs them, and `python -m bench.report` writes up the results."""
