"""Bidirectional encoders: BERT, DistilBERT, RoBERTa, XLM-RoBERTa, ModernBERT and DeBERTa-v2 and v3."""
