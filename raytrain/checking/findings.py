"""What `check` returns."""

import textwrap
from dataclasses import dataclass, field


@dataclass(repr=False)
class Findings:
    task: str
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """What deserves a look, and may be meant."""
    faults: list[str] = field(default_factory=list)
    """What would stop a run, or break one of its promises."""

    def __repr__(self) -> str:
        lines = [self.task, *(f"  {name:<12}{fact}" for name, fact in self.facts.items())]
        for label, messages in (("Warning", self.warnings), ("Fault", self.faults)):
            lines += [f"{label}: {textwrap.indent(message, '  ').lstrip()}" for message in messages]
        if not (self.warnings or self.faults):
            lines.append("No problems found.")
        return "\n".join(lines)
