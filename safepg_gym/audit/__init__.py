"""Check the guarantee by experiment: many runs on tasks whose true return is known."""

from safepg_gym.audit.findings import Finding, format_findings
from safepg_gym.audit.runs import run_audit

__all__ = ["Finding", "format_findings", "run_audit"]
