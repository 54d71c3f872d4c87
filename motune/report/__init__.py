"""What motune tells the user: the report, and progress while it searches."""

from motune.report.records import Attempt, Candidate, Repair, Report, Site

__all__ = ["Attempt", "Candidate", "Repair", "Report", "Site"]
