"""Where candidates come from. Nothing here is trusted: it decides the cost, never the safety."""
