"""Run a user's program, and compare what its operators do with what is claimed of them.

The command's process runs launch, findings, mends and report. The program's own processes
run startup, and from there the rest, which imports torch. They share only records.
"""
