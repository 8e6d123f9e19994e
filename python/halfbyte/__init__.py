"""A fast runtime for 4-bit language models.

    model = halfbyte.load("Qwen/Qwen2.5-0.5B-Instruct-AWQ")
    print(model.chat("Why is the sky blue?"))

A script for lmdeploy can import `pipeline` and its configs from here instead.
"""

from ._answers import Answer, Delta, Stream, ToolCall
from ._errors import BackendError, ClosedError, DownloadError, Error, FileError, OutOfMemoryError, RequestError
from ._lmdeploy.chat_template import ChatTemplateConfig
from ._lmdeploy.engine_config import PytorchEngineConfig, SpeculativeConfig, TurbomindEngineConfig
from ._lmdeploy.generation_config import GenerationConfig
from ._lmdeploy.pipeline import Pipeline, pipeline
from ._lmdeploy.response import Response
from ._lmdeploy.vision import VisionConfig
from ._model import Model, load
from ._native import VERSION
from ._quantize import quantize

__version__ = VERSION
__all__ = [
    "Answer",
    "BackendError",
    "ChatTemplateConfig",
    "ClosedError",
    "Delta",
    "DownloadError",
    "Error",
    "FileError",
    "GenerationConfig",
    "Model",
    "OutOfMemoryError",
    "Pipeline",
    "PytorchEngineConfig",
    "RequestError",
    "Response",
    "SpeculativeConfig",
    "Stream",
    "ToolCall",
    "TurbomindEngineConfig",
    "VisionConfig",
    "load",
    "pipeline",
    "quantize",
]
