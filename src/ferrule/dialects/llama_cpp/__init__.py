"""The part of llama.cpp's own API that editors use."""
