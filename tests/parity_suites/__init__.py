"""The suites that measure the checker. Run one with `PYTHONPATH=tests python -m parity_suites.NAME`."""
