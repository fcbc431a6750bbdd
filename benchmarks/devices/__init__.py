"""Memory on a device, and how well a job uses several."""
