"""A job as people read it: in the terminal, on the dashboard and in report.html. Nothing here imports torch."""
