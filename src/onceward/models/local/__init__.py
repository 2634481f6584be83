"""`local:` models, which llama.cpp runs on this machine."""

from onceward.models.local.model import LocalModel
from onceward.models.local.process import Endpoint

__all__ = ["Endpoint", "LocalModel"]
