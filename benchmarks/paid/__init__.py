"""Model requests paid to finish a job after a mishap or a change."""
