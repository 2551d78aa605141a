"""Which step to test next. Nothing here can affect the guarantee, only its cost."""
