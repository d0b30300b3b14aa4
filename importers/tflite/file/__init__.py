"""The TFLite flatbuffer, read and written with LiteRT's schema classes."""
