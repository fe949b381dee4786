"""Qwen3.5's backbone, vision tower and LoRA adapters, which every family builds on."""
