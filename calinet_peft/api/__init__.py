"""The public functions. They put the parts together, and print nothing but progress bars."""

from calinet_peft.api.calibrating import calibrate
from calinet_peft.api.measuring import ask, assess, evaluate
from calinet_peft.report.results import Assessment, Calibration, Evaluation, Reply

__all__ = ["Assessment", "Calibration", "Evaluation", "Reply", "ask", "assess", "calibrate", "evaluate"]
