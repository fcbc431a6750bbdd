"""The pipeline that serves the library, the command line and the scheduler."""
