"""Audio in and out of codecs: samples, sound files and files of codes."""
