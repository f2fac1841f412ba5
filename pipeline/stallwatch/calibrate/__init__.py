"""Sets thresholds from a team's own history."""
