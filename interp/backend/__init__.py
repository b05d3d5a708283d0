"""The only importer of TransformerLens and transformers."""
