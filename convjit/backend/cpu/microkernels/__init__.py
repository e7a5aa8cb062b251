"""The register tiles that several kernels share."""
