"""Building extensions from source, inspecting them, and the cache of their wheels."""
