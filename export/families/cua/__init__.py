"""Cua-S1: a Qwen3.5 vision-language model with a LoRA adapter."""
