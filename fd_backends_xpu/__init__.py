"""The backend for Kunlunxin P800 (XPU3), on Paddle."""
