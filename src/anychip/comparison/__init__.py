"""Run one file on several backends, say whether they agree, and find the layer where one does not."""

from anychip.comparison.driver import compare
from anychip.comparison.report import EntryVerdict, Finding, Measure, Report, Verdict
from anychip.comparison.traced_code import add_traced_code

__all__ = ["EntryVerdict", "Finding", "Measure", "Report", "Verdict", "add_traced_code", "compare"]
