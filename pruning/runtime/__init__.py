"""Where work runs: the pool protocol, one device's copy of the job, time and snapshots."""
