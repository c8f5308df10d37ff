"""Rollouts to and from vLLM's objects, OpenAI's replies and SGLang's."""
