"""The library: models, data, metrics, methods, search, verification and export. No database, HTTP or processes."""
