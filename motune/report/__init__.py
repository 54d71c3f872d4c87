"""What motune tells the user: the report, the related-operator graph, and progress while it searches."""

from motune.report.records import Attempt, Candidate, Change, Comparison, Note, Repair, Report, Site

__all__ = ["Attempt", "Candidate", "Change", "Comparison", "Note", "Repair", "Report", "Site"]
