"""The mHC boundary's steps in C++."""
