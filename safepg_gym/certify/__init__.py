"""The code that the guarantee rests on. It sees only arrays; docs/guarantee.md has its proof."""
