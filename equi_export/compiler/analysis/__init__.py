"""What each node of a traced energy depends on."""
