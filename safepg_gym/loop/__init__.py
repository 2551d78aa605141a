"""The learning loop of ``SafeAdaptivePG``, and what it carries from one call to the next."""
