"""Self-contained HTML reports of results, and their tables as files."""

from rankframe.report.files import html, save

__all__ = ["html", "save"]
