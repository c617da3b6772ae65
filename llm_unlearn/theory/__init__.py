"""The leverage formulas of Zhao, Amiri and Magdon-Ismail (2026), exact and local."""

from llm_unlearn.theory.linear import Regression
from llm_unlearn.theory.network import LocalModel

__all__ = ["LocalModel", "Regression"]
