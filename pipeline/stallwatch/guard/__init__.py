"""The detection core inside an agent's own process. Its public names are exported by `stallwatch`."""
