"""Scripts: workflows whose source is not trusted, run in a sandbox on the same journal."""

from onceward.workflows.scripts.allow import Allow, Limits
from onceward.workflows.scripts.program import Script, script_from_file

__all__ = ["Allow", "Limits", "Script", "script_from_file"]
