"""Collectors: give them a policy and a count, get whole episodes in chunks."""
