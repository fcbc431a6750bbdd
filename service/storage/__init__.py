"""What the server keeps: rows in a database, and bytes in an object store."""
