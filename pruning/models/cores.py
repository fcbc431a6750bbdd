"""How many cores there are to use. It imports no torch, since the server asks too."""


def core_count() -> int:
    """Those that this process may use, given its affinity and any container's quota."""
    # It is slow to import. joblib's own says 1 wherever /dev/shm is closed, as in the sandbox.
    from joblib.externals.loky import cpu_count

    return int(cpu_count())
