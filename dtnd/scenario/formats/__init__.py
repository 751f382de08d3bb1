"""Other tools' contact plans and traces, one format per module.

The entry point is `reading.read_plan_file`.
"""
