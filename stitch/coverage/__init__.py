"""Which architectures of transformers, diffusers and timm stitch takes, tried on small random instances."""
