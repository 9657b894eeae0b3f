"""Pieces of Mosaic GPU code that the stand-alone kernels and the megakernel share."""
