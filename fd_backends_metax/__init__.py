"""The backend for MetaX C500 and C550, on Paddle."""
