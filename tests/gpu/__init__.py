"""What only the GPU back ends need: an emulator, compile checks, and tests of streams, devices and tiles."""
