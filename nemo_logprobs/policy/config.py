"""Where earlier pickles look for `SamplingConfig`."""

from ..config.load import SamplingConfig as SamplingConfig
