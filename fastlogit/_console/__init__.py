"""Progress bars and diagnostic output."""
