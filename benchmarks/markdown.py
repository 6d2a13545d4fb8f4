"""Formatting of Markdown tables, and replacement of the generated sections of a page."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).parent.parent


def format_table(header, rows):
    """Return a Markdown table. `header` holds the column names, separated by " | "."""
    separator = "|".join(["---"] * (header.count("|") + 1))
    lines = [header, separator, *(" | ".join(row) for row in rows)]
    return "\n".join(f"| {line} |" for line in lines)


def replace_sections(relative_path, sections):
    """Write each value of `sections` between the ``<!-- key -->`` and ``<!-- /key -->`` markers."""
    path = PROJECT_ROOT / relative_path
    text = path.read_text(encoding="utf-8")
    for name, content in sections.items():
        start_marker = f"<!-- {name} -->"
        end_marker = f"<!-- /{name} -->"
        if start_marker not in text or end_marker not in text:
            raise ValueError(f"{relative_path} must contain {start_marker} and {end_marker}.")
        prefix = text[: text.index(start_marker)]
        suffix = text[text.index(end_marker) :]
        text = f"{prefix}{start_marker}\n\n{content}\n\n{suffix}"
    path.write_text(text, encoding="utf-8")
