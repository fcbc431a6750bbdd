"""Building and scoring candidates on a device, and the protocol by which that work is handed out."""
