"""The skill that teaches a coding agent the commands, in the Agent Skills format."""

from pathlib import Path

from stitch.errors import UsageError

NAME = "stitch-kernels"
FILE = "SKILL.md"


def skill_text() -> str:
    return (Path(__file__).parent / FILE).read_text("utf-8")


def install(skills: Path) -> Path:
    """Writes the skill under the folder `skills`. One that differs may have the user's edits, and stays."""
    path, text = skills.expanduser() / NAME / FILE, skill_text().encode()
    if path.exists() and path.read_bytes() != text:
        raise UsageError(f"{path} exists, and differs from this version's.", "Remove it, and run this again.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text)
    return path
