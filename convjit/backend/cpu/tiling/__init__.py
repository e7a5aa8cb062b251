"""How a pass is cut: into boxes of pixels, blocks of channels, and jobs for threads."""
