"""Never ship a worse policy: old and new are run in pairs. docs/trials-proof.md has the proof."""
