"""Races on an NVIDIA GPU. They are collected only where one of the GPU back ends can run."""
