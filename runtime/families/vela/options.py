"""The settings that Vela takes when it is loaded. The command line imports this, so it stays light."""

from typing import Literal, TypeAlias

Overflow: TypeAlias = Literal["truncate", "error"]
"""What happens to text that exceeds the context length."""

OPTIONS = {"noul_calibration": bool, "overflow": Overflow}
NOUL_VARIABLE = "VELA2_NOUL_CALIBRATION"
"""The environment variable that gives the default of `noul_calibration`."""
