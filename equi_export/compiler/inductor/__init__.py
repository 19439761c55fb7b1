"""All that speaks to Inductor."""
