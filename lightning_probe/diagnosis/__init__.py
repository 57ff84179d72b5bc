"""Turns samples into findings. Nothing here imports torch."""

from lightning_probe.diagnosis.checks import KINDS
from lightning_probe.diagnosis.rules import Rule
from lightning_probe.diagnosis.verdicts import Diagnosis

__all__ = ["KINDS", "Diagnosis", "Rule"]
