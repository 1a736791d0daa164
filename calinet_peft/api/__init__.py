"""The public functions. They put the parts together, and print nothing but progress bars."""

from calinet_peft.api.calibrating import calibrate
from calinet_peft.api.measuring import ask, assess, evaluate

__all__ = ["ask", "assess", "calibrate", "evaluate"]
