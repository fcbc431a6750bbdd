"""API, database, object store, scheduler, client and command line."""
