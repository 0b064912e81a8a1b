"""Validates a machine without modifying it: driver, system toolkit and the user's Python."""

from provision.doctor.diagnosis import doctor
from provision.doctor.report import Diagnosis, format_markdown

__all__ = ["Diagnosis", "doctor", "format_markdown"]
