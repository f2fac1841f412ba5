"""The guard in agent frameworks. Each module needs its framework installed; this package imports none."""
