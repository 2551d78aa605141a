"""The records and action distributions that every other package shares."""
