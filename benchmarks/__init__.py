"""Speed and memory, each measured beside its reference. `make bench` runs them all."""
